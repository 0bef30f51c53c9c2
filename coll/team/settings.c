#include "coll/team/settings.h"

#include "lmngr/core/options.h"
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { LARGEST_RADIX = 64 };

static const char separators[] = ",; \t\r\n";

static int find_word(const char *const *words, int count, const char *text, size_t len)
{
    for (int i = 0; i < count; i++)
        if (strlen(words[i]) == len && strncasecmp(words[i], text, len) == 0)
            return i;
    return -1;
}

static lmngr_status no_such_method(int collective, const char *text, size_t len)
{
    char methods[LMI_ERROR_BYTES / 2] = "";
    for (size_t method = 0, used = 0; method < BCOL_METHOD_COUNT; method++)
        if (bcol_algorithms[collective][method].list_round)
            used += (size_t)snprintf(methods + used, sizeof methods - used, "%s%s", used ? ", " : "",
                                     bcol_method_names[method]);
    return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_ALGORITHM: %s has no algorithm \"%.*s\"; use one of %s",
                    bcol_collective_names[collective], (int)len, text, methods);
}

/* Reads one "collective:method" and moves past it. */
static lmngr_status read_forced(struct coll_settings *settings, const char **text)
{
    size_t len = strcspn(*text, ":=,; \t\r\n");
    int collective = find_word(bcol_collective_names, BCOL_COLLECTIVE_COUNT, *text, len);
    if (collective < 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_ALGORITHM: \"%.*s\" is no collective; write pairs such as allreduce:ring",
                        (int)len, *text);
    *text += len + strspn(*text + len, ":= \t");
    len = strcspn(*text, separators);
    int method = find_word(bcol_method_names, BCOL_METHOD_COUNT, *text, len);
    if (method < 0 || !bcol_algorithms[collective][method].list_round)
        return no_such_method(collective, *text, len);
    *text += len;
    settings->forced[collective] = (uint8_t)method;
    return LMNGR_OK;
}

lmngr_status coll_read_settings(struct coll_settings *settings)
{
    const struct {
        enum lmi_option option;
        size_t *value;
    } numbers[] = {{LMI_OPT_TRANSPORTS, &settings->transports},
                   {LMI_OPT_RADIX, &settings->radix},
                   {LMI_OPT_REPRODUCIBLE, &settings->reproducible},
                   {LMI_OPT_CHECK, &settings->check},
                   {LMI_OPT_SIMD, &settings->simd},
                   {LMI_OPT_SHM_COPY, &settings->shm_copy},
                   {LMI_OPT_PROGRESS_THREAD, &settings->progress_thread},
                   {LMI_OPT_WAIT, &settings->wait},
                   {LMI_OPT_STALL_WARNING, &settings->stall_warning_ms},
                   {LMI_OPT_TIMEOUT, &settings->timeout_ms}};
    lmngr_status status = LMNGR_OK;
    for (size_t i = 0; i < LMI_COUNT(numbers) && status == LMNGR_OK; i++)
        status = lmi_option(numbers[i].option, numbers[i].value);
    if (status == LMNGR_OK && (settings->radix < 2 || settings->radix > LARGEST_RADIX))
        return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_RADIX is %zu; give a radix from 2 to %d", settings->radix, LARGEST_RADIX);

    memset(settings->forced, COLL_NOT_FORCED, sizeof settings->forced);
    const char *text = lmi_option_text(LMI_OPT_ALGORITHM);
    while (status == LMNGR_OK && *(text += strspn(text, separators)))
        status = read_forced(settings, &text);
    return status;
}
