/* What the library does for modules. */
#include "bcol/modules.h"

#include "lmngr/core/options.h"
#include "lmngr/nc/nc.h"
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

lmngr_status lmcoll_module_error(lmngr_status status, const char *format, ...)
{
    char text[LMI_ERROR_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    return LMI_FAIL(status, "%s", text);
}

const char *lmcoll_module_option(const char *name)
{
    for (enum lmi_option option = 0; name && option < LMI_OPTION_COUNT; option++)
        if (strcmp(lmi_option_row(option)->name, name) == 0)
            return lmi_option_text(option);
    return NULL;
}

void lmcoll_module_drop_nc(lmngr_pool *pool, lmngr_nc *nc)
{
    if (!nc)
        return;
    char reason[LMI_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", lmngr_last_error());
    lmngr_remove_nc(pool, nc);
    lmi_nc_abandon(nc);
    lmi_set_error("%s", reason);
}
