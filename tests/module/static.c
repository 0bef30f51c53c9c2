/* A library in LMNGR_MODULES registers with liblmcoll.so, which a program with its own copy of lmcoll never sees. */
#include <lmngr/coll.h>
#include <stdio.h>
#include <string.h>

int main(void)
{
    const lmcoll_team_params params = {.struct_size = sizeof params, .size = 1};
    lmcoll_team *team;
    lmngr_status status = lmcoll_team_create(&params, &team);
    puts(lmngr_last_error());
    return status == LMNGR_ERR_ARG && strstr(lmngr_last_error(), "another copy of lmcoll") ? 0 : 1;
}
