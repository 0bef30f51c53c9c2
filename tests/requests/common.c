#include "common.h"

#include <fcntl.h>
#include <sys/mman.h>

void meeting_open(struct meeting *meeting, struct rank *self, int channel)
{
    meeting->circle = (struct circle){.wire = self->world.wire, .size = self->size, .channel = channel};
    memcpy(meeting->circle.ranks, self->world.ranks, sizeof self->world.ranks);
    meeting->bootstrap = circle_bootstrap(&meeting->circle);
}

lmcoll_team *post_team(struct rank *self, lmcoll_team *parent, struct meeting *meeting)
{
    lmcoll_team *team = NULL;
    lmcoll_team_params params = self->params;
    params.bootstrap = &meeting->bootstrap;
    MUST(parent ? lmcoll_team_post_subset(parent, self->world.ranks, self->size, params.bootstrap, &team)
                : lmcoll_team_post(&params, &team));
    return team;
}

lmngr_status create_team(struct rank *self, lmcoll_team *parent, struct meeting *meeting, lmcoll_team **team)
{
    lmcoll_team_params params = self->params;
    params.bootstrap = &meeting->bootstrap;
    return parent ? lmcoll_team_create_subset(parent, self->world.ranks, self->size, params.bootstrap, team)
                  : lmcoll_team_create(&params, team);
}

lmngr_status await_team(lmcoll_team *team)
{
    lmngr_status status;
    while ((status = lmcoll_team_test(team)) == LMNGR_PENDING)
        usleep(50);
    return status;
}

lmcoll_request *post_barrier(lmcoll_team *team)
{
    lmcoll_request *request = NULL;
    MUST(lmcoll_post(team, &(lmcoll_args){.struct_size = sizeof(lmcoll_args), .collective = LMCOLL_BARRIER}, &request));
    return request;
}

lmngr_status wait_and_free(lmcoll_request *request)
{
    lmngr_status status = lmcoll_request_wait(request);
    MUST(lmcoll_request_free(request));
    return status;
}

static int captured = -1;

/* A test's own failures still reach the terminal. */
static ssize_t sort_line(void *cookie, const char *text, size_t len)
{
    (void)cookie;
    return write(len > 6 && memcmp(text, "lmngr:", 6) == 0 ? captured : STDERR_FILENO, text, len);
}

void capture_warnings(void)
{
    if (captured < 0) {
        stderr = fopencookie(NULL, "w", (cookie_io_functions_t){.write = sort_line});
        REQUIRE(stderr && setvbuf(stderr, NULL, _IONBF, 0) == 0, "cannot replace stderr");
    } else {
        close(captured);
    }
    captured = memfd_create("warnings", 0);
    REQUIRE(captured >= 0 && fcntl(captured, F_SETFL, O_APPEND) == 0, "cannot make a file");
}

const char *warnings(void)
{
    static char text[8192];
    ssize_t len = pread(captured, text, sizeof text - 1, 0);
    text[len > 0 ? len : 0] = '\0';
    return text;
}

size_t count_lines(const char *text)
{
    size_t count = 0;
    for (; *text; text++)
        count += *text == '\n';
    return count;
}
