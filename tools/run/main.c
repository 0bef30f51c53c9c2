/* lmngr-run: becomes the given program, with the MPI drop-in preloaded or Open MPI's component turned on. */
#include "hosts/mpi/base/option.h"
#include "tools/run/builds.h"
#include "tools/run/needs.h"
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* As env(1) has them. */
enum { EXIT_OWN_FAILURE = 125, EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

static const char usage[] = "Usage: mpirun -np 4 lmngr-run [--component] [--] PROGRAM [ARGUMENT...]\n"
                            "Runs an MPI program, or a script that starts one, with lmngr's collectives.\n"
                            "\n"
                            "      --component  have Open MPI load lmngr as a component, and preload nothing\n"
                            "  -h, --help       print this help\n"
                            "      --version    print the release, and the MPIs that it was built for\n"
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

static void set_list(const char *variable, const char *first, const char *rest)
{
    char *list;
    if (asprintf(&list, "%s%s%s", first, *first ? ":" : "", rest) < 0 || setenv(variable, list, 1) != 0)
        quit(EXIT_OWN_FAILURE, "cannot set %s: %s", variable, strerror(errno));
    free(list);
}

/* What the user put in the list comes first, and so stays on top. */
static void append(const char *variable, const char *item)
{
    const char *old = getenv(variable);
    set_list(variable, old ? old : "", item);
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
    if (strchr(path, ':'))
        quit(EXIT_OWN_FAILURE, "cannot load %s; install lmngr in a folder with no colon in its path", path);
}

static void preload(const char *name)
{
    char path[PATH_MAX];
    find_library(name, path);
    /* A space ends an entry of LD_PRELOAD, but not one of LD_LIBRARY_PATH. */
    bool has_space = strchr(path, ' ');
    append("LD_PRELOAD", has_space ? name : path);
    if (has_space) {
        *strrchr(path, '/') = '\0';
        append("LD_LIBRARY_PATH", path);
    }
}

static void prepare_preload(const char *program)
{
    struct needs needs = read_needs(program);
    /* It may still start a program that we can reach. */
    if (needs.is_static)
        fprintf(stderr, "lmngr: %s is linked statically, so it runs untouched; link it with a shared MPI\n", program);
    /* The selector says the same, but a program's own __asan_default_options() would hide that. */
    if (needs.address_sanitizer)
        append("ASAN_OPTIONS", "verify_asan_link_order=0");
    preload(RUN_SELECTOR);
}

/* Open MPI runs any component on its search path, and itself expands the two words to its usual folders. */
static void prepare_component(const char *program)
{
    static const char variable[] = "OMPI_MCA_mca_base_component_path";
    if (!RUN_HAS_COMPONENT)
        quit(EXIT_OWN_FAILURE, "this installation has no Open MPI component; leave out --component, or rebuild lmngr "
                               "with Open MPI's development headers");
    struct needs needs = read_needs(program);
    if (needs.is_for_other_mpi)
        fprintf(stderr, "lmngr: %s does not use Open MPI, so it runs untouched; leave out --component\n", program);
    char folder[PATH_MAX];
    find_library("lmngr/openmpi/mca_coll_lmngr.so", folder);
    *strrchr(folder, '/') = '\0';
    const char *usual = getenv(variable);
    set_list(variable, folder, usual && *usual ? usual : "SYSTEM_DEFAULT:USER_DEFAULT");
    /* That thread calls the host, so MPI_Init must give MPI_THREAD_MULTIPLE. */
    if (option_is("LMNGR_PROGRESS_THREAD", "1,y,yes,true,on"))
        setenv("OMPI_MPI_THREAD_LEVEL", "3", 0);
}

static int print_version(void)
{
    printf("lmngr-run %s\n", LMNGR_RELEASE);
    for (const struct build *build = builds; build < BUILDS_END; build++)
        printf("%s: %s\n", build->name, build->host);
    if (RUN_HAS_COMPONENT)
        puts("component: mca_coll_lmngr.so");
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    char **command = argv + (argc > 0);
    void (*prepare)(const char *program) = prepare_preload;
    while (*command && **command == '-') {
        const char *option = *command++;
        if (strcmp(option, "--") == 0)
            break;
        if (strcmp(option, "-h") == 0 || strcmp(option, "--help") == 0)
            return fputs(usage, stdout) < 0;
        if (strcmp(option, "--version") == 0)
            return print_version();
        if (strcmp(option, "--component") != 0)
            quit(EXIT_OWN_FAILURE, "unknown option %s; mpirun's options go before lmngr-run (see --help)", option);
        prepare = prepare_component;
    }
    if (!*command) {
        fputs(usage, stderr);
        return EXIT_OWN_FAILURE;
    }
    if (!option_is("LMNGR_MPI", ",auto,none,openmpi,mpich,abi"))
        quit(EXIT_OWN_FAILURE, "LMNGR_MPI is \"%s\"; unset it, or set it to none to run without lmngr",
             getenv("LMNGR_MPI"));
    if (!option_is("LMNGR_MPI", "none"))
        prepare(*command);
    execvp(*command, command);
    quit(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run %s: %s", *command, strerror(errno));
}
