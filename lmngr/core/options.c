#include "lmngr/core/options.h"

#include <ctype.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define PREFIX "LMNGR_"
#define BLANKS " \t\r\n"

enum { LONGEST_NAME = 64 };

static const struct lmi_option_row rows[] = {
#define OPTION(name, kind, fallback, words, meaning) {PREFIX #name, LMI_KIND_##kind, fallback, words, meaning},
#include "lmngr/core/options.def"
#undef OPTION
};

/* ---- Values ---- */

struct span {
    const char *text;
    size_t len;
};

static struct span trimmed(const char *text, size_t len)
{
    for (; len > 0 && strchr(BLANKS, *text); len--)
        text++;
    while (len > 0 && strchr(BLANKS, text[len - 1]))
        len--;
    return (struct span){text, len};
}

static struct span whole(const char *text)
{
    return trimmed(text, strlen(text));
}

/* The word's place in a list separated by commas, or -1. */
static int word_index(struct span word, const char *words)
{
    for (int index = 0;; index++) {
        size_t len = strcspn(words, ",");
        if (len == word.len && strncasecmp(word.text, words, len) == 0)
            return index;
        if (words[len] == '\0')
            return -1;
        words += len + 1;
    }
}

/* A number with a unit after it. Its value is digits / divisor. */
struct decimal {
    size_t digits, divisor;
    bool overflowed;
    struct span unit;
};

static bool read_decimal(const char *text, struct decimal *number)
{
    *number = (struct decimal){.divisor = 1};
    bool any = false, fraction = false;
    for (text += strspn(text, BLANKS); isdigit((unsigned char)*text) || (*text == '.' && !fraction); text++) {
        if (*text == '.') {
            fraction = true;
            continue;
        }
        any = true;
        number->overflowed |= __builtin_mul_overflow(number->digits, 10, &number->digits);
        number->overflowed |= __builtin_add_overflow(number->digits, *text - '0', &number->digits);
        number->overflowed |= __builtin_mul_overflow(number->divisor, fraction ? 10 : 1, &number->divisor);
    }
    number->unit = whole(text);
    return any;
}

static lmngr_status bad_value(const char *what, const char *text, const char *problem, const char *words)
{
    struct span value = whole(text);
    return LMI_FAIL(LMNGR_ERR_ARG, "%s is \"%.*s\", which is %s%s", what, (int)lmi_min(value.len, 200), value.text,
                    problem, words);
}

/* 0 if it is not a unit of bytes. */
static size_t size_unit(struct span unit)
{
    static const char *const spellings[] = {",b,byte,bytes", "k,kb,kib", "m,mb,mib", "g,gb,gib", "t,tb,tib"};
    for (size_t i = 0; i < LMI_COUNT(spellings); i++)
        if (word_index(unit, spellings[i]) >= 0)
            return (size_t)1 << (10 * i);
    return 0;
}

lmngr_status lmi_parse_size(const char *text, const char *what, size_t *bytes)
{
    struct decimal number;
    size_t unit = read_decimal(text, &number) ? size_unit(number.unit) : 0, scaled;
    /* "1.024" could be meant as 1024, so a fraction needs a unit. */
    if (unit == 0 || (unit == 1 && number.divisor > 1))
        return bad_value(what, text, "not a size; write it as 4096, 64k, 2MiB or 1 GB", "");
    if (number.overflowed || __builtin_mul_overflow(number.digits, unit, &scaled))
        return bad_value(what, text, "too large", "");
    if (scaled % number.divisor != 0)
        return bad_value(what, text, "not a whole number of bytes; use a smaller unit", "");
    *bytes = scaled / number.divisor;
    return LMNGR_OK;
}

lmngr_status lmi_parse_count(const char *text, const char *what, size_t *count)
{
    struct decimal number;
    if (!read_decimal(text, &number) || number.unit.len > 0 || number.divisor > 1)
        return bad_value(what, text, "not a whole number; write only digits", "");
    if (number.overflowed)
        return bad_value(what, text, "too large", "");
    *count = number.digits;
    return LMNGR_OK;
}

static lmngr_status parse_seconds(const char *text, const char *what, size_t *milliseconds)
{
    static const size_t unit_ms[] = {1000, 1000, 1000, 1, 60000, 3600000};
    struct decimal number;
    int unit = read_decimal(text, &number) ? word_index(number.unit, ",s,sec,ms,min,h") : -1;
    size_t scaled;
    if (unit < 0)
        return bad_value(what, text, "not a time; write seconds, as in 60 or 0.5", "");
    if (number.overflowed || __builtin_mul_overflow(number.digits, unit_ms[unit], &scaled))
        return bad_value(what, text, "too large", "");
    /* Rounded up, since 0 means never. */
    *milliseconds = scaled / number.divisor + (scaled % number.divisor != 0);
    return LMNGR_OK;
}

static int truth(const char *text)
{
    int index = word_index(whole(text), "0,1,no,yes,off,on,false,true,n,y");
    return index < 0 ? -1 : index % 2;
}

static lmngr_status parse_bool(const char *text, const char *what, size_t *value)
{
    int index = truth(text);
    if (index < 0)
        return bad_value(what, text, "neither on nor off; write 1 or 0", "");
    *value = (size_t)index;
    return LMNGR_OK;
}

static lmngr_status parse_choice(const char *text, const struct lmi_option_row *row, size_t *value)
{
    int index = word_index(whole(text), row->words);
    if (index < 0 && truth(text) == 0)
        index = word_index(whole("off"), row->words);
    if (index < 0)
        return bad_value(row->name, text, "not one of ", row->words);
    *value = (size_t)index;
    return LMNGR_OK;
}

static lmngr_status parse_set(const char *text, const struct lmi_option_row *row, size_t *value)
{
    static const char separators[] = ",;" BLANKS;
    size_t bits = 0;
    for (const char *next = text + strspn(text, separators); *next; next += strspn(next, separators)) {
        struct span word = {next, strcspn(next, separators)};
        int index = word_index(word, row->words);
        if (index < 0) {
            bits = 0;
            break;
        }
        bits |= (size_t)1 << index;
        next += word.len;
    }
    if (bits == 0)
        return bad_value(row->name, text, "not a list of one or more of ", row->words);
    *value = bits;
    return LMNGR_OK;
}

/* ---- Misspelt names ---- */

size_t lmi_edit_distance(const char *typed, size_t typed_len, const char *name)
{
    size_t len = lmi_min(typed_len, LONGEST_NAME), costs[LONGEST_NAME + 1];
    for (size_t i = 0; i <= len; i++)
        costs[i] = i;
    for (; *name; name++) {
        size_t diagonal = costs[0]++;
        for (size_t i = 1; i <= len; i++) {
            size_t replace = diagonal + (toupper((unsigned char)typed[i - 1]) != toupper((unsigned char)*name));
            diagonal = costs[i];
            costs[i] = lmi_min(replace, lmi_min(costs[i], costs[i - 1]) + 1);
        }
    }
    return costs[len];
}

static void warn_if_unknown(struct span typed)
{
    const char *nearest = rows[0].name;
    size_t least = SIZE_MAX;
    for (size_t i = 0; i < LMI_COUNT(rows); i++) {
        if (strlen(rows[i].name) == typed.len && memcmp(rows[i].name, typed.text, typed.len) == 0)
            return;
        size_t distance = lmi_edit_distance(typed.text, typed.len, rows[i].name);
        if (distance < least) {
            least = distance;
            nearest = rows[i].name;
        }
    }
    lmi_warn("%.*s is not an option and is ignored; the nearest is %s", (int)typed.len, typed.text, nearest);
}

static void check_names_once(void)
{
    static atomic_bool checked;
    if (atomic_load_explicit(&checked, memory_order_relaxed) || atomic_exchange(&checked, true))
        return;
    /* topology.c may be swapping the pointer in another thread. */
    for (char **entry = __atomic_load_n(&environ, __ATOMIC_ACQUIRE); entry && *entry; entry++)
        if (strncasecmp(*entry, PREFIX, strlen(PREFIX)) == 0)
            warn_if_unknown((struct span){*entry, strcspn(*entry, "=")});
}

/* ---- Options ---- */

const struct lmi_option_row *lmi_option_row(enum lmi_option option)
{
    return &rows[option];
}

/* Callers may keep the text, so each distinct value that had blanks around it is copied once, for good. */
static const char *lasting_copy(struct span value)
{
    static struct copy {
        struct copy *next;
        char text[];
    } * _Atomic copies;
    struct copy *copy = copies;
    while (copy && (strlen(copy->text) != value.len || memcmp(copy->text, value.text, value.len) != 0))
        copy = copy->next;
    if (copy)
        return copy->text;
    if (!(copy = calloc(1, sizeof *copy + value.len + 1)))
        return value.text;
    memcpy(copy->text, value.text, value.len);
    for (copy->next = copies; !atomic_compare_exchange_weak(&copies, &copy->next, copy);)
        ;
    return copy->text;
}

const char *lmi_option_text(enum lmi_option option)
{
    check_names_once();
    const char *text = getenv(rows[option].name);
    struct span value = whole(text ? text : "");
    if (value.len == 0)
        return rows[option].fallback;
    return value.text[value.len] == '\0' ? value.text : lasting_copy(value);
}

lmngr_status lmi_option(enum lmi_option option, size_t *value)
{
    const struct lmi_option_row *row = &rows[option];
    const char *text = lmi_option_text(option);
    switch (row->kind) {
    case LMI_KIND_BOOL:
        return parse_bool(text, row->name, value);
    case LMI_KIND_COUNT:
        return lmi_parse_count(text, row->name, value);
    case LMI_KIND_SIZE:
        return lmi_parse_size(text, row->name, value);
    case LMI_KIND_SECONDS:
        return parse_seconds(text, row->name, value);
    case LMI_KIND_CHOICE:
        return parse_choice(text, row, value);
    case LMI_KIND_SET:
        return parse_set(text, row, value);
    case LMI_KIND_TEXT:
        break;
    }
    *value = strlen(text);
    return LMNGR_OK;
}
