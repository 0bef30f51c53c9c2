/* Open MPI has no hook for MPI_Abort, but announces it through a help function that it lets runtimes replace. */
#include <ompi_config.h>

#include "hosts/mpi/report/report.h"
#include "hosts/openmpi/abort.h"
#include <opal/util/show_help.h>
#include <stdlib.h>
#include <string.h>

static void report_if_aborting(const char *topic)
{
    if (strcmp(topic, "mpi-abort") == 0)
        dropin_report_abort();
}

#if OMPI_MAJOR_VERSION >= 5

static opal_show_vhelp_fn_t show_as_before;

static int show(const char *file, const char *topic, int is_error, va_list arguments)
{
    report_if_aborting(topic);
    return show_as_before(file, topic, is_error, arguments);
}

void component_watch_for_abort(void)
{
    show_as_before = opal_show_vhelp;
    opal_show_vhelp = show;
}

#else

#include <orte/util/show_help.h>

/* Open MPI 4's runtime has no form that takes a va_list, but one that takes the finished text. */
static int show(const char *file, const char *topic, int is_error, ...)
{
    report_if_aborting(topic);
    va_list arguments;
    va_start(arguments, is_error);
    char *text = opal_show_help_vstring(file, topic, is_error, arguments);
    va_end(arguments);
    int result = text ? orte_show_help_norender(file, topic, is_error, text) : OPAL_SUCCESS;
    free(text);
    return result;
}

void component_watch_for_abort(void)
{
    opal_show_help = show;
}

#endif
