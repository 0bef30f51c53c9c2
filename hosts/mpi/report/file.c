/* The file that LMNGR_REPORT_FILE names. */
#include "hosts/mpi/report/summary.h"
#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct field {
    char text[HOST_NAME_MAX + NAME_MAX];
};

static struct field host_name(void)
{
    struct field field = {""};
    gethostname(field.text, sizeof field.text - 1);
    return field;
}

/* NULL outside a batch job. */
static const char *job_id(void)
{
    static const char *const variables[] = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"};
    for (size_t i = 0; i < LMI_COUNT(variables); i++) {
        const char *id = getenv(variables[i]);
        if (id && *id)
            return id;
    }
    return NULL;
}

/* Empty if the letter stands for nothing. */
static struct field expand_letter(char letter)
{
    struct field field = {""};
    const char *text = letter == '%' ? "%" : letter == 'e' ? program_invocation_short_name : NULL;
    time_t now = time(NULL);
    struct tm parts;
    if (letter == 'h')
        field = host_name();
    else if (text || (letter == 'j' && (text = job_id())))
        snprintf(field.text, sizeof field.text, "%s", *text ? text : "program");
    else if (letter == 'p' || letter == 'j')
        snprintf(field.text, sizeof field.text, "%d", (int)getpid());
    else if (letter == 't')
        strftime(field.text, sizeof field.text, "%Y%m%dT%H%M%SZ", gmtime_r(&now, &parts));
    return field;
}

/* Absolute, since the program may change its folder before it ends. */
static lmngr_status expand(const char *pattern, char path[PATH_MAX])
{
    size_t len = 0;
    if (*pattern != '/' && getcwd(path, PATH_MAX - 1)) {
        len = strlen(path);
        path[len++] = '/';
    }
    for (const char *next = pattern; *next; next++) {
        struct field field = *next == '%' ? expand_letter(*++next) : (struct field){{*next}};
        if (!*field.text)
            return LMI_FAIL(LMNGR_ERR_ARG,
                            "LMNGR_REPORT_FILE has \"%%%.1s\", which is none of %%j (job), %%p (process), %%h (host), "
                            "%%e (program), %%t (time) and %%%%",
                            next);
        len += (size_t)snprintf(path + len, PATH_MAX - len, "%s", field.text);
        if (len >= PATH_MAX)
            return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_REPORT_FILE gives a path that is too long");
    }
    return LMNGR_OK;
}

static lmngr_status cannot_write(const char *path)
{
    return LMI_FAIL(LMNGR_ERR_SYSTEM, "LMNGR_REPORT_FILE names %.300s, which cannot be written: %m", path);
}

lmngr_status dropin_report_name_file(const char *pattern, char path[PATH_MAX])
{
    lmngr_status status = expand(pattern, path);
    if (status != LMNGR_OK)
        return status;
    struct stat facts;
    bool exists = stat(path, &facts) == 0;
    if (exists && S_ISDIR(facts.st_mode))
        return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_REPORT_FILE names the folder %.300s; add a name such as /%%j.json", path);
    char copy[PATH_MAX];
    memcpy(copy, path, strlen(path) + 1);
    return access(exists ? path : dirname(copy), W_OK) == 0 ? LMNGR_OK : cannot_write(path);
}

static bool write_file(const char *path, const char *mode, const char *text, size_t len)
{
    FILE *file = fopen(path, mode);
    if (!file)
        return false;
    bool is_whole = fwrite(text, 1, len, file) == len;
    return fclose(file) == 0 && is_whole;
}

lmngr_status dropin_report_save(const char *path, const char *text, size_t len)
{
    /* A link or a device, such as /dev/stdout, is written to and not replaced. */
    struct stat facts;
    if (lstat(path, &facts) == 0 && !S_ISREG(facts.st_mode))
        return write_file(path, "we", text, len) ? LMNGR_OK : cannot_write(path);
    char *draft;
    if (asprintf(&draft, "%s.%s.%d", path, host_name().text, (int)getpid()) < 0)
        return cannot_write(path);
    bool is_saved = write_file(draft, "wxe", text, len) && rename(draft, path) == 0;
    lmngr_status status = is_saved ? LMNGR_OK : cannot_write(path);
    if (!is_saved)
        unlink(draft);
    free(draft);
    return status;
}
