#include "hosts/mpi/forward/rules_parse.h"

#include "lmngr/core/options.h"
#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t"
#define SEPARATORS ",;\r\n"

static const char *const forwardings[] = {
    [DROPIN_FORWARD_AUTO] = "auto", [DROPIN_FORWARD_NONE] = "none", [DROPIN_FORWARD_ALL] = "all"};

static char *trim(char *text)
{
    text += strspn(text, BLANKS);
    for (size_t len = strlen(text); len > 0 && strchr(BLANKS, text[len - 1]);)
        text[--len] = '\0';
    return text;
}

/* Steps over `prefix` and the blanks after it, if the text starts so. */
static bool take(char **text, const char *prefix)
{
    if (strncmp(*text, prefix, strlen(prefix)) != 0)
        return false;
    *text = trim(*text + strlen(prefix));
    return true;
}

/* ---- Ranges ---- */

typedef lmngr_status number_parser(const char *text, const char *what, size_t *value);

/* N, N-M, N-, -M, N+ or N-inf. */
static lmngr_status parse_span(char *text, number_parser *parse, const char *what, struct dropin_range *range)
{
    size_t len = strlen(text);
    if (len > 0 && text[len - 1] == '+')
        text[len - 1] = '-';
    char *upper = text + strcspn(text, "-");
    if (*upper == '\0') {
        lmngr_status status = parse(text, what, &range->least);
        range->most = range->least;
        return status;
    }
    *upper = '\0';
    upper = trim(upper + 1);
    bool is_open = *upper == '\0' || strcmp(upper, "inf") == 0;
    lmngr_status status = *text || is_open ? parse(text, what, &range->least) : LMNGR_OK;
    return status != LMNGR_OK || is_open ? status : parse(upper, what, &range->most);
}

/* A span, or <N, <=N, >N or >=N. */
static lmngr_status parse_range(char *text, number_parser *parse, const char *what, struct dropin_range *range)
{
    *range = (struct dropin_range){0, SIZE_MAX};
    take(&text, "=");
    bool below = take(&text, "<");
    if (!below && !take(&text, ">"))
        return parse_span(text, parse, what, range);
    bool inclusive = take(&text, "=");
    size_t bound;
    lmngr_status status = parse(text, what, &bound);
    if (status != LMNGR_OK)
        return status;
    if (!inclusive && bound == (below ? 0 : SIZE_MAX))
        *range = (struct dropin_range){1, 0};
    else if (below)
        range->most = bound - !inclusive;
    else
        range->least = bound + !inclusive;
    return LMNGR_OK;
}

/* Narrows the rule by one of the fields after its name. */
static lmngr_status parse_condition(char *text, struct dropin_rule *rule)
{
    bool nodes = take(&text, "nodes");
    if (!nodes && !take(&text, "size") && !take(&text, "bytes") && (isalpha((unsigned char)*text) || *text == '\0'))
        return LMI_FAIL(LMNGR_ERR_ARG, "\"%.60s\" is neither sizes, such as 0-4k, nor nodes, such as nodes=2-", text);
    struct dropin_range range, *narrowed = nodes ? &rule->nodes : &rule->bytes;
    lmngr_status status = nodes ? parse_range(text, lmi_parse_count, "a number of nodes", &range)
                                : parse_range(text, lmi_parse_size, "a size", &range);
    if (status != LMNGR_OK)
        return status;
    *narrowed = (struct dropin_range){lmi_max(narrowed->least, range.least), lmi_min(narrowed->most, range.most)};
    if (narrowed->least > narrowed->most)
        return LMI_FAIL(LMNGR_ERR_ARG, "no %s is in its range; write one as in %s", nodes ? "number of nodes" : "size",
                        nodes ? "nodes=2-8" : "4k-1M");
    return LMNGR_OK;
}

/* ---- Names ---- */

static lmngr_status refuse_name(const char *typed)
{
    if (strpbrk(typed, BLANKS "=<>"))
        return LMI_FAIL(LMNGR_ERR_ARG, "put commas between rules and colons within them, as in bcast,allreduce:>4k");
    const char *nearest = NULL;
    size_t len = strlen(typed), least = len / 2 + 1;
    for (size_t i = 0; i < LMI_COUNT(forwardings) + DROPIN_FUNCTIONS; i++) {
        const char *name = i < DROPIN_FUNCTIONS ? dropin_function_names[i] : forwardings[i - DROPIN_FUNCTIONS];
        size_t distance = lmi_edit_distance(typed, len, name);
        if (distance < least) {
            least = distance;
            nearest = name;
        }
    }
    if (nearest && least > 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "\"%.60s\" is not a collective; the nearest word is %s", typed, nearest);
    return LMI_FAIL(LMNGR_ERR_ARG,
                    "\"%.60s\" is not a collective; write auto, none, all, or rules such as bcast,allreduce:64k-",
                    typed);
}

static bool is_reduction(int function)
{
    int collective = function % DROPIN_COLLECTIVES;
    return collective == LMCOLL_REDUCE || collective == LMCOLL_ALLREDUCE ||
           (collective >= LMCOLL_REDUCE_SCATTER && collective <= LMCOLL_EXSCAN);
}

/* Hosts let a receiver of these offer more room than is sent, and a rank may know only its room. */
static bool may_have_room_to_spare(int function)
{
    int collective = function % DROPIN_COLLECTIVES;
    return collective == LMCOLL_BCAST || collective == LMCOLL_GATHER || collective == LMCOLL_SCATTER;
}

/* A rule by size leaves out the functions whose ranks could match it differently. */
static lmngr_status parse_name(char *pattern, bool reproducible, struct dropin_rule *rule)
{
    take(&pattern, "mpi_");
    bool by_size = rule->bytes.least > 0 || rule->bytes.most < SIZE_MAX, any_named = false, any_usable = false;
    for (int function = 0; function < DROPIN_FUNCTIONS; function++) {
        if (strcmp(pattern, "all") != 0 && fnmatch(pattern, dropin_function_names[function], 0) != 0)
            continue;
        bool usable = !by_size || (dropin_size_is_shared(function) && !may_have_room_to_spare(function));
        any_named = true;
        any_usable |= usable;
        rule->names[function] = usable && !(reproducible && is_reduction(function));
    }
    if (!any_named)
        return refuse_name(pattern);
    if (!any_usable)
        return LMI_FAIL(LMNGR_ERR_ARG, "the ranks of %.60s may each know another size, so leave the sizes out",
                        pattern);
    return LMNGR_OK;
}

/* ---- Rules ---- */

static lmngr_status parse_rule(char *text, bool reproducible, struct dropin_rule *rule)
{
    *rule = (struct dropin_rule){.bytes = {0, SIZE_MAX}, .nodes = {1, SIZE_MAX}};
    char every[] = "*", *name = strncmp(text, "nodes", strlen("nodes")) == 0 ? every : trim(strsep(&text, ":"));
    lmngr_status status = LMNGR_OK;
    while (text && status == LMNGR_OK)
        status = parse_condition(trim(strsep(&text, ":")), rule);
    return status == LMNGR_OK ? parse_name(name, reproducible, rule) : status;
}

static lmngr_status add_item(char *text, bool reproducible, struct dropin_rules *rules, bool *has_forwarding)
{
    for (size_t i = 0; i < LMI_COUNT(forwardings); i++) {
        if (strcmp(text, forwardings[i]) != 0)
            continue;
        if (*has_forwarding && rules->forwarding != i)
            return LMI_FAIL(LMNGR_ERR_ARG, "it contradicts %s; keep one of them", forwardings[rules->forwarding]);
        *has_forwarding = true;
        rules->forwarding = (enum dropin_forwarding)i;
        return LMNGR_OK;
    }
    struct dropin_rule *rule = &rules->list[rules->count++];
    lmngr_status status = parse_rule(text, reproducible, rule);
    for (int function = 0; function < DROPIN_FUNCTIONS; function++)
        rules->names[function] |= rule->names[function];
    return status;
}

/* Cuts up `text`. */
static lmngr_status add_items(char *text, bool reproducible, struct dropin_rules *rules)
{
    bool has_forwarding = false;
    while (text) {
        char *item = trim(strsep(&text, SEPARATORS)), typed[100];
        snprintf(typed, sizeof typed, "%s", item);
        /* Not tolower(), which follows the program's locale. */
        for (char *letter = item; *letter; letter++)
            if (*letter >= 'A' && *letter <= 'Z')
                *letter += 'a' - 'A';
        if (*item && add_item(item, reproducible, rules, &has_forwarding) != LMNGR_OK)
            return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_FORWARD has the bad rule \"%s\": %s", typed, lmngr_last_error());
    }
    return LMNGR_OK;
}

lmngr_status dropin_rules_parse(const char *text, bool reproducible, struct dropin_rules *rules)
{
    size_t items = 1;
    for (const char *next = text; (next = strpbrk(next, SEPARATORS)); next++)
        items++;
    struct dropin_rules parsed = {.list = calloc(items, sizeof *parsed.list)};
    char *copy = strdup(text);
    lmngr_status status = copy && parsed.list ? add_items(copy, reproducible, &parsed)
                                              : LMI_FAIL(LMNGR_ERR_NOMEM, "there is no memory for LMNGR_FORWARD");
    free(copy);
    if (status == LMNGR_OK)
        *rules = parsed;
    else
        free(parsed.list);
    return status;
}

static bool is_within(struct dropin_range range, size_t value)
{
    return range.least <= value && value <= range.most;
}

bool dropin_rules_include(const struct dropin_rules *rules, int function, size_t bytes, size_t nodes)
{
    for (size_t i = 0; i < rules->count; i++) {
        const struct dropin_rule *rule = &rules->list[i];
        if (rule->names[function] && is_within(rule->bytes, bytes) && is_within(rule->nodes, nodes))
            return true;
    }
    return false;
}

static uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

uint64_t dropin_rules_digest(const struct dropin_rules *rules)
{
    uint64_t digest = rules->forwarding;
    for (size_t i = 0; i < rules->count && rules->forwarding != DROPIN_FORWARD_ALL; i++) {
        const struct dropin_rule *rule = &rules->list[i];
        uint64_t ranges =
            mix(mix(mix(mix(1, rule->bytes.least), rule->bytes.most), rule->nodes.least), rule->nodes.most);
        for (size_t function = 0; function < DROPIN_FUNCTIONS; function++)
            digest += rule->names[function] ? mix(mix(ranges, function), 0) : 0;
    }
    return digest;
}
