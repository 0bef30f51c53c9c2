/* The grammar of LMNGR_FORWARD. */
#include "hosts/mpi/forward/rules_parse.h"
#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct dropin_rules parsed(const char *text)
{
    struct dropin_rules rules;
    cr_assert_eq(dropin_rules_parse(text, false, &rules), LMNGR_OK, "%s", lmngr_last_error());
    return rules;
}

static uint64_t digest(const char *text)
{
    struct dropin_rules rules = parsed(text);
    uint64_t result = dropin_rules_digest(&rules);
    free(rules.list);
    return result;
}

static bool forwards(const char *text, int function, size_t bytes, size_t nodes)
{
    struct dropin_rules rules = parsed(text);
    bool result = rules.names[function] && dropin_rules_include(&rules, function, bytes, nodes);
    free(rules.list);
    return result;
}

Test(rules, spellings_of_one_rule_agree)
{
    static const char *const groups[][8] = {
        {"auto", "", " AUTO\r\n", ",;"},
        {"none", "None,"},
        {"all", "ALL", "all,bcast"},
        {"allreduce:64k-", "MPI_Allreduce : >= 64 KiB", "allreduce:65536+", "allreduce:>65535", "allreduce:64K-inf",
         "auto,allreduce:size>=64kb", "allreduce:0.0625M-"},
        {"allreduce:0-64k", "allreduce:-64k", "allreduce:<=64k", "allreduce:bytes=0 - 64k", "allreduce:<65537"},
        {"allreduce:64k", "allreduce:64k-64k", "allreduce:>=64k:<=64k"},
        {"bcast,scan:nodes=2-", "scan:nodes>1;bcast", "bcast\r\nscan:nodes >= 2\r\n", "bcast:0-,scan:Nodes=2+,"},
        {"nodes=2-", "*:nodes=2-", "all:nodes>1"},
        {"nodes=1", "*:nodes<2", "nodes=0-1"},
        {"*scan", "scan,exscan,iscan,iexscan"},
        {"none,*scan"},
    };
    for (size_t group = 0; group < LMI_COUNT(groups); group++) {
        for (const char *const *text = groups[group] + 1; *text; text++)
            cr_expect_eq(digest(*text), digest(groups[group][0]), "%s", *text);
        for (size_t other = 0; other < group; other++)
            cr_expect_neq(digest(groups[other][0]), digest(groups[group][0]), "%s", groups[group][0]);
    }
}

Test(rules, a_bad_rule_is_named_with_its_remedy)
{
    static const char *const cases[][2] = {
        {"bcast,Alreduce:1k", "rule \"Alreduce:1k\": \"alreduce\" is not a collective; the nearest word is allreduce"},
        {"all_reduce", "the nearest word is allreduce"},
        {"broadcast", "the nearest word is bcast"},
        {"atuo", "the nearest word is auto"},
        {"\"all\"", "the nearest word is all"},
        {"1", "write auto, none, all, or rules"},
        {"off", "write auto, none, all, or rules"},
        {"none:1k", "write auto, none, all, or rules"},
        {":1k", "write auto, none, all, or rules"},
        {"scan:0-1,024", "rule \"024\""},
        {"bcast reduce", "put commas between rules"},
        {"bcast>1k", "colons within them"},
        {"bcast:", "neither sizes"},
        {"bcast:node=2", "such as nodes=2-"},
        {"bcast:1q", "a size is \"1q\", which is not a size"},
        {"bcast:1.024", "not a size"},
        {"bcast:-", "not a size"},
        {"bcast:1k-2k-3k", "not a size"},
        {"bcast:1k+2k", "not a size"},
        {"bcast:4k-1k", "no size is in its range"},
        {"bcast:<0", "no size is in its range"},
        {"bcast:99999999999999999999-", "too large"},
        {"bcast:nodes=0", "no number of nodes is in its range"},
        {"bcast:nodes=2k", "not a whole number"},
        {"alltoallv:1k-", "the ranks of alltoallv may each know another size"},
        {"bcast:0-64", "the ranks of bcast may each know another size, so leave the sizes out"},
        {"neighbor_*:0-8", "each know another size"},
        {"auto,none", "it contradicts auto"},
    };
    for (size_t i = 0; i < LMI_COUNT(cases); i++) {
        struct dropin_rules rules = {.count = 7};
        cr_expect_eq(dropin_rules_parse(cases[i][0], false, &rules), LMNGR_ERR_ARG, "%s", cases[i][0]);
        cr_expect(strstr(lmngr_last_error(), cases[i][1]), "%s", lmngr_last_error());
        cr_expect_eq(rules.count, 7);
    }
}

Test(rules, no_size_applies_where_ranks_could_disagree)
{
    for (int function = 0; function < DROPIN_FUNCTIONS; function++) {
        const char *name = dropin_function_names[function];
        bool is_uneven = strstr(name, "neighbor") || strstr(name, "alltoallv") || strstr(name, "alltoallw") ||
                         strstr(name, "bcast") || (strstr(name, "scatter") && !strstr(name, "reduce")) ||
                         (strstr(name, "gather") && !strstr(name, "allgather"));
        cr_expect_eq(forwards("*:8-", function, 8, 1), !is_uneven, "%s", name);
        cr_expect(forwards("nodes=2", function, 8, 2), "%s", name);
    }
}

Test(rules, reproducible_reductions_are_never_named)
{
    struct dropin_rules rules;
    cr_assert_eq(dropin_rules_parse("*", true, &rules), LMNGR_OK);
    for (int function = 0; function < DROPIN_FUNCTIONS; function++) {
        const char *name = dropin_function_names[function];
        cr_expect_eq(rules.names[function], !strstr(name, "reduce") && !strstr(name, "scan"), "%s", name);
    }
    free(rules.list);
}

static size_t below(unsigned *seed, size_t limit)
{
    return (size_t)rand_r(seed) % limit;
}

Test(rules, random_rules_match_their_ranges_and_nothing_else)
{
    unsigned seed = 1;
    for (int round = 0; round < 3000; round++) {
        int named = LMCOLL_ALLGATHER + (int)below(&seed, 3) + DROPIN_COLLECTIVES * (int)below(&seed, 3);
        size_t least = below(&seed, 6), most = least + below(&seed, 6), most_nodes = 1 + below(&seed, 3);
        char text[100];
        snprintf(text, sizeof text, "%s:%zu-%zu:nodes<=%zu", dropin_function_names[named], least, most, most_nodes);
        int function = below(&seed, 2) ? named : (int)below(&seed, DROPIN_FUNCTIONS);
        size_t bytes = below(&seed, 12), nodes = 1 + below(&seed, 4);
        cr_assert_eq(forwards(text, function, bytes, nodes),
                     function == named && least <= bytes && bytes <= most && nodes <= most_nodes, "%s", text);
    }
}

Test(rules, any_text_is_taken_or_explained)
{
    static const char *const pieces[] = {"bcast", "all", "nodes", "mpi_", "*", "[", "\\", ":",  ":",  ",",   "-",   "+",
                                         "<",     ">",   "=",     " ",    "1", "k", ".",  "\n", "%s", "inf", "\xff"};
    unsigned seed = 2;
    for (int round = 0; round < 10000; round++) {
        char text[100] = "", *end = text;
        for (size_t count = below(&seed, 12); count > 0; count--)
            end = stpcpy(end, pieces[below(&seed, LMI_COUNT(pieces))]);
        struct dropin_rules rules = {0};
        if (dropin_rules_parse(text, false, &rules) != LMNGR_OK)
            cr_assert(strstr(lmngr_last_error(), "LMNGR_FORWARD has the bad rule"), "%s", text);
        free(rules.list);
    }
}
