/* lmngr-info: what this machine offers lmngr, and the options in force. */
#include "lmngr/core/options.h"
#include "tools/info/sections.h"
#include "tools/info/writer.h"
#include <lmngr/lmngr.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { USAGE_ERROR = 2 };

static const char usage[] =
    "Usage: lmngr-info [--json]\n\n"
    "Shows NUMA nodes, RDMA devices, limits, which kernel features work here, and every option with its value.\n"
    "Distances are from the node that it runs on. The status is 1 if an option has a bad value.\n\n"
    "      --json     print JSON, with sizes in bytes and null for unlimited or unknown\n"
    "  -h, --help\n"
    "  -V, --version\n";

static void report_option(enum lmi_option option, bool json)
{
    const struct lmi_option_row *row = lmi_option_row(option);
    const char *text = lmi_option_text(option);
    size_t value;
    bool good = lmi_option(option, &value) == LMNGR_OK;
    write_item(row->name);
    write_text("value", text);
    if (json || text != row->fallback)
        write_text("default", row->fallback);
    if (good && row->kind == LMI_KIND_SIZE && json)
        write_bytes("bytes", value);
    if (*row->words)
        write_text("choices", row->words);
    write_sentence("meaning", row->meaning);
    if (!good)
        write_sentence("error", lmngr_last_error());
    write_close();
}

/* Each bad value is also told on stderr, after the report, where it will be seen. */
static bool complain_of_options(void)
{
    bool good = true;
    size_t value;
    for (enum lmi_option option = 0; option < LMI_OPTION_COUNT; option++) {
        if (lmi_option(option, &value) != LMNGR_OK) {
            lmi_warn("%s", lmngr_last_error());
            good = false;
        }
    }
    return good;
}

static bool report(bool json)
{
    (void)lmi_option_text(LMI_OPT_BLOCK_SIZE); /* warns of misspelt names now, and not in each probe */
    write_begin(json);
    write_text("lmngr", lmngr_version());
    bool good = report_numa_nodes() == LMNGR_OK && report_devices() == LMNGR_OK;
    if (!good)
        lmi_warn("%s", lmngr_last_error());
    report_limits();
    report_features();
    write_list("options");
    for (enum lmi_option option = 0; option < LMI_OPTION_COUNT; option++)
        report_option(option, json);
    write_close();
    write_end();
    good &= fflush(stdout) == 0 && !ferror(stdout);
    return complain_of_options() && good;
}

int main(int argc, char **argv)
{
    bool json = false;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "-h") == 0 || strcmp(argv[i], "--help") == 0)
            return fputs(usage, stdout) < 0;
        if (strcmp(argv[i], "-V") == 0 || strcmp(argv[i], "--version") == 0)
            return printf("lmngr-info %s\n", lmngr_version()) < 0;
        if (strcmp(argv[i], "--json") != 0) {
            fprintf(stderr, "lmngr-info: unknown argument \"%s\"\n%s", argv[i], usage);
            return USAGE_ERROR;
        }
        json = true;
    }
    return report(json) ? EXIT_SUCCESS : EXIT_FAILURE;
}
