#include "tests/pool/support.h"

#include "lmngr/core/options.h"
#include "lmngr/core/topology.h"
#include <stdlib.h>

static lmngr_status read_as(enum lmi_option option, const char *text, size_t *value)
{
    setenv(lmi_option_row(option)->name, text, 1);
    return lmi_option(option, value);
}

Test(options, values_may_be_typed_in_many_ways)
{
    static const struct {
        enum lmi_option option;
        const char *text;
        size_t value;
    } cases[] = {{LMI_OPT_BLOCK_SIZE, "4096", 4096},
                 {LMI_OPT_BLOCK_SIZE, "64k", 65536},
                 {LMI_OPT_BLOCK_SIZE, "2MiB", 2 * MIB},
                 {LMI_OPT_BLOCK_SIZE, " 2 MB\r", 2 * MIB},
                 {LMI_OPT_BLOCK_SIZE, "1.5m", 1536 * KIB},
                 {LMI_OPT_BLOCK_SIZE, "8G", (size_t)8 << 30},
                 {LMI_OPT_BLOCK_SIZE, "010 B", 10},
                 {LMI_OPT_BLOCK_SIZE, "", 65536},
                 {LMI_OPT_BLOCK_SIZE, " \r", 65536},
                 {LMI_OPT_LIST_SIZE, "\t12 \n", 12},
                 {LMI_OPT_REPORT, "1", 1},
                 {LMI_OPT_REPORT, "Yes", 1},
                 {LMI_OPT_REPORT, "ON\r", 1},
                 {LMI_OPT_REPORT, "true", 1},
                 {LMI_OPT_MONITOR, "off", 0},
                 {LMI_OPT_MONITOR, " No", 0},
                 {LMI_OPT_MONITOR, "FALSE", 0},
                 {LMI_OPT_TIMEOUT, "2", 2000},
                 {LMI_OPT_TIMEOUT, ".25", 250},
                 {LMI_OPT_TIMEOUT, "0.0001", 1},
                 {LMI_OPT_TIMEOUT, "30 s", 30000},
                 {LMI_OPT_TIMEOUT, "50ms", 50},
                 {LMI_OPT_TIMEOUT, "2min", 120000},
                 {LMI_OPT_HUGE_PAGES, "Require\r", 2},
                 {LMI_OPT_HUGE_PAGES, "0", 0},
                 {LMI_OPT_TRANSPORTS, "p2p, SHM", 5},
                 {LMI_OPT_TRANSPORTS, "verbs,\r", 2},
                 {LMI_OPT_TRANSPORTS, "shm verbs", 3}};
    for (size_t i = 0; i < LMI_COUNT(cases); i++) {
        size_t value = SIZE_MAX;
        cr_expect_eq(read_as(cases[i].option, cases[i].text, &value), LMNGR_OK, "%s", lmngr_last_error());
        cr_expect_eq(value, cases[i].value, "\"%s\" gave %zu", cases[i].text, value);
    }
}

Test(options, a_bad_value_is_named_with_its_variable)
{
    static const struct {
        enum lmi_option option;
        const char *texts[12];
    } cases[] = {
        {LMI_OPT_BLOCK_SIZE,
         {"k", "-1", "64x", "1,024", "1.024", "1e3", "0x10", "6 4k", "0.3k", "18446744073709551616", "16777216T"}},
        {LMI_OPT_LIST_SIZE, {"many", "-3", "2.5", "4k", "99999999999999999999"}},
        {LMI_OPT_REPORT, {"2", "maybe", "\"1\""}},
        {LMI_OPT_TIMEOUT, {"-1", "1,5", ".", "1.2.3", "5m"}},
        {LMI_OPT_HUGE_PAGES, {"1", "pre", "off,prefer"}},
        {LMI_OPT_TRANSPORTS, {"shm,udp", ",", "^verbs"}}};
    for (size_t i = 0; i < LMI_COUNT(cases); i++) {
        for (const char *const *text = cases[i].texts; *text; text++) {
            size_t value = 77;
            cr_expect_eq(read_as(cases[i].option, *text, &value), LMNGR_ERR_ARG, "\"%s\" was accepted", *text);
            const char *error = lmngr_last_error();
            CHECK(value == 77 && strstr(error, lmi_option_row(cases[i].option)->name) && strstr(error, *text));
        }
    }
}

Test(options, text_loses_the_blanks_around_it)
{
    setenv("LMNGR_NODE_ID", " rack 7\r", 1);
    cr_assert_str_eq(lmi_option_text(LMI_OPT_NODE_ID), "rack 7");
}

Test(topology, reading_it_leaves_no_plugin_loaded_and_leaves_the_environment)
{
    const struct lmi_machine *first, *second;
    OK(lmi_machine(&first));
    OK(lmi_machine(&second));
    CHECK(first == second && !getenv("HWLOC_PLUGINS_PATH"));
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    for (char line[1024]; fgets(line, sizeof line, maps);)
        CHECK(!strstr(line, "/hwloc/hwloc_"));
    fclose(maps);
}
