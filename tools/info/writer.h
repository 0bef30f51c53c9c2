/* Writes one tree of facts to standard output, as indented text or as JSON. */
#ifndef INFO_WRITER_H
#define INFO_WRITER_H

#include <stdbool.h>
#include <stddef.h>

void write_begin(bool json);
void write_end(void);

/* Each is ended by write_close(). An item is an object in a list, and text puts it on one line. */
void write_object(const char *key);
void write_list(const char *key);
void write_item(const char *name);
void write_close(void);

void write_text(const char *key, const char *text);
/* Text gives it a line of its own. */
void write_sentence(const char *key, const char *text);
void write_flag(const char *key, bool value);
/* A negative number is unknown, and null in JSON. */
void write_number(const char *key, long long value);
/* SIZE_MAX is unlimited, and null in JSON. */
void write_bytes(const char *key, size_t bytes);

#endif
