/* lmngr-run: becomes the given program, with the MPI drop-in preloaded. */
#include "tools/run/builds.h"
#include "tools/run/needs.h"
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* As env(1) has them. */
enum { EXIT_OWN_FAILURE = 125, EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

static const char usage[] = "Usage: mpirun -np 4 lmngr-run [--] PROGRAM [ARGUMENT...]\n"
                            "Runs an MPI program, or a script that starts one, with lmngr's collectives.\n"
                            "\n"
                            "  -h, --help     print this help\n"
                            "      --version  print the release, and the MPIs that it was built for\n"
                            "\n"
                            "LMNGR_REPORT=1 prints what was handled. lmngr-info lists the other variables.\n";

static __attribute__((noreturn, format(printf, 2, 3))) void quit(int status, const char *format, ...)
{
    char message[2 * PATH_MAX];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fprintf(stderr, "lmngr-run: %s\n", message);
    exit(status);
}

/* Adds to the end of a list in the environment. What the user put there comes first, and so stays on top. */
static void append(const char *variable, const char *item)
{
    const char *old = getenv(variable);
    char *list;
    if (asprintf(&list, "%s%s%s", old ? old : "", old && *old ? ":" : "", item) < 0 || setenv(variable, list, 1) != 0)
        quit(EXIT_OWN_FAILURE, "cannot set %s: %s", variable, strerror(errno));
    free(list);
}

static void find_library(const char *name, char path[PATH_MAX])
{
    char own[PATH_MAX], folder[2 * PATH_MAX];
    if (!realpath("/proc/self/exe", own))
        quit(EXIT_OWN_FAILURE, "cannot find its own folder: /proc/self/exe: %s", strerror(errno));
    snprintf(folder, sizeof folder, "%.*s%s", (int)(basename(own) - own), own, RUN_BIN_TO_LIB);
    bool found = realpath(folder, path) && strlen(path) + 1 + strlen(name) < PATH_MAX;
    if (found)
        sprintf(path + strlen(path), "/%s", name);
    if (!found || access(path, R_OK) != 0)
        quit(EXIT_OWN_FAILURE,
             "cannot read %s/%s; lmngr-run must stay beside its libraries (a link to it may go anywhere)", folder,
             name);
}

static void preload(const char *name)
{
    char path[PATH_MAX];
    find_library(name, path);
    if (strchr(path, ':'))
        quit(EXIT_OWN_FAILURE, "cannot preload %s; install lmngr in a folder with no colon in its path", path);
    /* A space ends an entry of LD_PRELOAD, but not one of LD_LIBRARY_PATH. */
    bool has_space = strchr(path, ' ');
    append("LD_PRELOAD", has_space ? name : path);
    if (has_space) {
        *strrchr(path, '/') = '\0';
        append("LD_LIBRARY_PATH", path);
    }
}

static const char *library_to_preload(void)
{
    const char *choice = getenv("LMNGR_MPI");
    if (!choice || !*choice || strcmp(choice, "auto") == 0)
        return RUN_SELECTOR;
    for (const struct build *build = builds; build < BUILDS_END; build++)
        if (strcmp(choice, build->name) == 0)
            return build->drop_in;
    quit(EXIT_OWN_FAILURE, "LMNGR_MPI is \"%s\"; unset it, or name an MPI that `lmngr-run --version` lists", choice);
}

static bool has_build(const char *host)
{
    for (const struct build *build = builds; build < BUILDS_END; build++)
        if (strcmp(host, build->host) == 0)
            return true;
    return false;
}

static void prepare(const char *program)
{
    const char *library = library_to_preload();
    struct needs needs = read_needs(program);
    if (*needs.mpi && !has_build(needs.mpi)) {
        say_no_build(needs.mpi);
        return;
    }
    /* It may still start a program that we can reach. */
    if (needs.is_static)
        fprintf(stderr, "lmngr: %s is linked statically, so it runs untouched; link it with a shared MPI\n", program);
    /* That sanitizer wants to be loaded first, for fear of libraries that replace malloc. Ours does not. */
    if (needs.address_sanitizer)
        append("ASAN_OPTIONS", "verify_asan_link_order=0");
    preload(library);
}

static int print_version(void)
{
    printf("lmngr-run %s\n", LMNGR_RELEASE);
    for (const struct build *build = builds; build < BUILDS_END; build++)
        printf("%s: %s\n", build->name, build->host);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    char **command = argv + 1;
    if (argc > 1 && (strcmp(*command, "-h") == 0 || strcmp(*command, "--help") == 0))
        return fputs(usage, stdout) < 0;
    if (argc > 1 && strcmp(*command, "--version") == 0)
        return print_version();
    if (argc > 1 && strcmp(*command, "--") == 0)
        command++;
    else if (argc > 1 && **command == '-')
        quit(EXIT_OWN_FAILURE, "unknown option %s; mpirun's options go before lmngr-run (see --help)", *command);
    if (argc < 1 || !*command) {
        fputs(usage, stderr);
        return EXIT_OWN_FAILURE;
    }
    prepare(*command);
    execvp(*command, command);
    quit(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run %s: %s", *command, strerror(errno));
}
