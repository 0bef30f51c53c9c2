/* What the library does for modules, and with their failures. */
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

void bcol_expect_reason(const lmcoll_module *module)
{
    if (!bcol_built_in(module))
        lmi_set_error("%s", "");
}

lmngr_status bcol_blame(const lmcoll_module *module, const char *callback, lmngr_status status)
{
    if (!strstr(lmngr_status_name(status), "_ERR_"))
        return LMI_FAIL(LMNGR_ERR_SYSTEM,
                        "the module %s is faulty: %s gave %d, and not LMNGR_OK or an LMNGR_ERR_ value", module->name,
                        callback, (int)status);
    if (bcol_built_in(module))
        return status;
    if (strcmp(lmngr_last_error(), "no error") == 0)
        lmi_set_error("it gave %s and no reason", lmngr_status_name(status));
    return LMI_FAIL(status, "the module %s %s in %s: %s", module->name,
                    status == LMNGR_ERR_UNSUPPORTED ? "declined" : "failed", callback, lmngr_last_error());
}
