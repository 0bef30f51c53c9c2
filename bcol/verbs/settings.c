/* The module's options, apart from those that name ports. */
#include "bcol/verbs/verbs.h"
#include "lmngr/core/options.h"
#include <ctype.h>
#include <strings.h>

enum { SHORTEST_TIMEOUT_MS = 100, LONGEST_TIMEOUT_MS = 12 * 3600 * 1000 };

/* Reads "auto", or a number in decimal or after 0x. `base` is 16 for what people write in hexadecimal regardless. */
static lmngr_status read_code(enum lmi_option option, int base, unsigned long most, const char *example, int *code)
{
    const char *text = lmi_option_text(option);
    char *end;
    unsigned long value = strtoul(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : base);
    if (strcasecmp(text, "auto") == 0)
        *code = VERBS_AUTO;
    else if (isxdigit((unsigned char)*text) && !*end && value <= most)
        *code = (int)value;
    else
        return LMI_FAIL(LMNGR_ERR_ARG, "%s is \"%s\"; give auto or %s", lmi_option_row(option)->name, text, example);
    return LMNGR_OK;
}

static lmngr_status read_timeout(uint64_t *timeout_ns)
{
    size_t ms;
    lmngr_status status = lmi_option(LMI_OPT_VERBS_TIMEOUT, &ms);
    if (status != LMNGR_OK)
        return status;
    if (ms < SHORTEST_TIMEOUT_MS || ms > LONGEST_TIMEOUT_MS)
        return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_VERBS_TIMEOUT is \"%s\"; give seconds from 0.1 to %d",
                        lmi_option_text(LMI_OPT_VERBS_TIMEOUT), LONGEST_TIMEOUT_MS / 1000);
    *timeout_ns = ms * VERBS_MS;
    return LMNGR_OK;
}

lmngr_status bcol_verbs_read_settings(struct verbs_settings *settings)
{
    lmngr_status status = read_timeout(&settings->timeout_ns);
    if (status == LMNGR_OK)
        status = lmi_option(LMI_OPT_VERBS_MAX_QPS, &settings->max_qps);
    if (status == LMNGR_OK)
        status = lmi_option(LMI_OPT_VERBS_TRIAL, &settings->trial);
    if (status == LMNGR_OK)
        status = lmi_option(LMI_OPT_VERBS_RELAXED_ORDERING, &settings->relaxed_ordering);
    if (status == LMNGR_OK)
        status = read_code(LMI_OPT_VERBS_TRAFFIC_CLASS, 10, UINT8_MAX,
                           "a number from 0 to 255: 4 times the DSCP, plus 2", &settings->traffic_class);
    if (status == LMNGR_OK)
        status = read_code(LMI_OPT_VERBS_SERVICE_LEVEL, 10, 15, "a number from 0 to 15", &settings->service_level);
    if (status == LMNGR_OK)
        status = read_code(LMI_OPT_VERBS_PKEY, 16, UINT16_MAX, "a key such as 0x8001", &settings->pkey);
    return status;
}
