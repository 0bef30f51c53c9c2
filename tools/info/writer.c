#include "tools/info/writer.h"

#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { DEEPEST = 8, NAME_WIDTH = 26 };
enum kind { OBJECT, LIST, ITEM };

static struct {
    enum kind kind;
    bool empty;
} levels[DEEPEST];
static int depth;
static bool as_json;

/* The length of the valid UTF-8 character at `text`, or 0. */
static int character_len(const unsigned char *text)
{
    static const unsigned least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (*text < 0x80)
        return 1;
    int len = *text < 0xc0 ? 0 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : *text < 0xf8 ? 4 : 0;
    unsigned code = *text & (0x7fU >> len);
    for (int i = 1; i < len; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3fU);
    }
    return code < least[len] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000) ? 0 : len;
}

static void put_json_string(const char *string)
{
    putchar('"');
    for (const unsigned char *text = (const unsigned char *)string; *text;) {
        int len = character_len(text);
        if (len == 0 || *text < ' ')
            printf("\\u%04x", len == 0 ? 0xfffdU : *text);
        else
            printf("%s%.*s", *text == '"' || *text == '\\' ? "\\" : "", len, (const char *)text);
        text += len ? len : 1;
    }
    putchar('"');
}

static void new_line(void)
{
    printf("\n%*s", 2 * depth, "");
}

static int put_words(const char *key)
{
    for (const char *letter = key; *letter; letter++)
        putchar(*letter == '_' ? ' ' : *letter);
    return (int)strlen(key);
}

/* Whatever goes before a value. */
static void put_key(const char *key)
{
    bool first = levels[depth].empty;
    levels[depth].empty = false;
    if (as_json) {
        printf("%s\n%*s", first ? "" : ",", 2 * depth + 2, "");
        if (key)
            printf("\"%s\": ", key);
    } else if (levels[depth].kind == ITEM) {
        fputs(first ? " " : ", ", stdout);
        put_words(key);
        fputs(": ", stdout);
    } else {
        if (depth > 0 || !first)
            new_line();
        int len = put_words(key);
        printf("%*s ", depth > 0 && len < NAME_WIDTH ? NAME_WIDTH - len : 0, "");
    }
}

static void open_level(enum kind kind, const char *key)
{
    if (as_json) {
        put_key(kind == ITEM ? NULL : key);
        putchar(kind == LIST ? '[' : '{');
    } else {
        levels[depth].empty = false;
        fputs(depth == 0 ? "\n" : "", stdout);
        new_line();
        if (kind == ITEM)
            printf("%-*s", NAME_WIDTH, key);
        else
            put_words(key);
    }
    levels[++depth].kind = kind;
    levels[depth].empty = true;
}

void write_begin(bool json)
{
    as_json = json;
    levels[0].empty = true;
    fputs(json ? "{" : "", stdout);
}

void write_end(void)
{
    puts(as_json ? "\n}" : "");
}

void write_object(const char *key)
{
    open_level(OBJECT, key);
}

void write_list(const char *key)
{
    open_level(LIST, key);
}

void write_item(const char *name)
{
    open_level(ITEM, name);
    if (as_json)
        write_text("name", name);
}

void write_close(void)
{
    if (as_json) {
        if (!levels[depth].empty)
            new_line();
        putchar(levels[depth].kind == LIST ? ']' : '}');
    } else if (levels[depth].empty && levels[depth].kind == LIST) {
        fputs(": none", stdout);
    }
    depth--;
}

void write_text(const char *key, const char *text)
{
    put_key(key);
    if (as_json)
        put_json_string(text);
    else
        fputs(*text ? text : "(none)", stdout);
}

void write_sentence(const char *key, const char *text)
{
    if (as_json) {
        write_text(key, text);
        return;
    }
    new_line();
    printf("  %s", text);
}

void write_flag(const char *key, bool value)
{
    put_key(key);
    fputs(as_json ? (value ? "true" : "false") : (value ? "yes" : "no"), stdout);
}

void write_number(const char *key, long long value)
{
    put_key(key);
    if (value < 0)
        fputs(as_json ? "null" : "unknown", stdout);
    else
        printf("%lld", value);
}

void write_bytes(const char *key, size_t bytes)
{
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
    put_key(key);
    size_t unit = 0;
    if (bytes == SIZE_MAX) {
        fputs(as_json ? "null" : "unlimited", stdout);
    } else if (as_json) {
        printf("%zu", bytes);
    } else {
        while (unit < 4 && bytes >> 10 * (unit + 1) > 0)
            unit++;
        printf("%.4g %s", (double)bytes / (double)((size_t)1 << 10 * unit), units[unit]);
    }
}
