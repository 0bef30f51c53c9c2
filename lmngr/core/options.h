/* The LMNGR_ variables, defined by the table in options.def. Nothing else in the library reads them. */
#ifndef LMI_OPTIONS_H
#define LMI_OPTIONS_H

#include "lmngr/core/error.h"

enum lmi_option_kind {
    LMI_KIND_BOOL,    /* 0 or 1 */
    LMI_KIND_COUNT,   /* a whole number */
    LMI_KIND_SIZE,    /* bytes */
    LMI_KIND_SECONDS, /* typed in seconds, perhaps with a fraction; read as milliseconds */
    LMI_KIND_CHOICE,  /* the index of one of the words */
    LMI_KIND_SET,     /* a bit for each of the words given */
    LMI_KIND_TEXT
};

enum lmi_option {
#define OPTION(name, kind, fallback, words, meaning) LMI_OPT_##name,
#include "lmngr/core/options.def"
#undef OPTION
    LMI_OPTION_COUNT
};

struct lmi_option_row {
    const char *name; /* with its LMNGR_ prefix */
    enum lmi_option_kind kind;
    const char *fallback, *words, *meaning;
};

LMI_SHARED const struct lmi_option_row *lmi_option_row(enum lmi_option option);

/* Reads the environment afresh. A bad value gives LMNGR_ERR_ARG, naming the variable and the value. The first read
 * in a process warns of misspelt names. */
LMI_SHARED lmngr_status lmi_option(enum lmi_option option, size_t *value);

/* The value without the blanks around it, or the default if it is unset or blank. Never NULL. */
LMI_SHARED const char *lmi_option_text(enum lmi_option option);

/* Reads a size such as "64k", "2MiB" or "2 MB". `what` names it in the error. */
LMI_SHARED lmngr_status lmi_parse_size(const char *text, const char *what, size_t *bytes);

/* Reads a whole number, likewise. */
LMI_SHARED lmngr_status lmi_parse_count(const char *text, const char *what, size_t *count);

/* Edits, whatever the case, that turn what was typed into the name. */
LMI_SHARED size_t lmi_edit_distance(const char *typed, size_t typed_len, const char *name);

#endif
