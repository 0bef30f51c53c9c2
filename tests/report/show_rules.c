/* Prints what a value of LMNGR_FORWARD means, a line for each function of each rule. */
#include "hosts/mpi/forward/rules_parse.h"
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    struct dropin_rules rules;
    if (argc != 2 || dropin_rules_parse(argv[1], false, &rules) != LMNGR_OK) {
        fprintf(stderr, "%s\n", lmngr_last_error());
        return 1;
    }
    printf("forwarding %d\n", (int)rules.forwarding);
    for (const struct dropin_rule *rule = rules.list; rule < rules.list + rules.count; rule++)
        for (int function = 0; function < DROPIN_FUNCTIONS; function++)
            if (rule->names[function])
                printf("%s, %zu to %zu bytes, %zu to %zu nodes\n", dropin_function_names[function], rule->bytes.least,
                       rule->bytes.most, rule->nodes.least, rule->nodes.most);
    free(rules.list);
    return 0;
}
