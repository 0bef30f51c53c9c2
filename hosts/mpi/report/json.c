/* The report as LMNGR_REPORT_FILE gets it. Fields may be added; any other change needs a new format number. All
 * numbers are whole, so the program's locale cannot touch them. */
#include "hosts/mpi/report/summary.h"
#include "lmngr/core/options.h"
#include <errno.h>
#include <inttypes.h>
#include <string.h>

enum { FORMAT = 1 };

/* The bytes of the character that starts the text, or 0 if that is not valid UTF-8. */
static size_t character_bytes(const unsigned char *text, size_t len)
{
    static const uint32_t least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    if (*text < 0x80)
        return 1;
    size_t bytes = *text < 0xc0 || *text >= 0xf8 ? 0 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
    if (bytes > len)
        return 0;
    uint32_t code = *text & 0x7fU >> bytes;
    for (size_t i = 1; i < bytes; i++) {
        if (text[i] >> 6 != 2)
            return 0;
        code = code << 6 | (text[i] & 0x3fU);
    }
    return code >= least[bytes] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? bytes : 0;
}

/* A file's name need not be UTF-8, as JSON must. Each stray byte becomes the replacement character. */
static void write_string(FILE *out, const char *text, size_t len)
{
    fputc('"', out);
    for (size_t i = 0, bytes; i < len; i += lmi_max(bytes, 1)) {
        const unsigned char *first = (const unsigned char *)text + i;
        bytes = character_bytes(first, len - i);
        if (bytes == 0 || *first < ' ' || *first == '"' || *first == '\\')
            fprintf(out, "\\u%04x", bytes == 0 ? 0xfffd : *first);
        else
            fwrite(first, 1, bytes, out);
    }
    fputc('"', out);
}

static void write_text_field(FILE *out, const char *key, const char *text)
{
    fprintf(out, "  \"%s\": ", key);
    write_string(out, text, strlen(text));
    fputs(",\n", out);
}

static void write_spread(FILE *out, const char *key, int64_t least, int64_t most, int64_t total)
{
    fprintf(out, "\"%s\": {\"least\": %" PRId64 ", \"most\": %" PRId64 ", \"total\": %" PRId64 "}", key, least, most,
            total);
}

static void begin_item(FILE *out, bool *is_first)
{
    fputs(*is_first ? "\n    " : ",\n    ", out);
    *is_first = false;
}

static void write_note_items(FILE *out, const char *text, bool *is_first)
{
    for (text += strspn(text, "\n"); *text; text += strspn(text, "\n")) {
        size_t len = strcspn(text, "\n");
        begin_item(out, is_first);
        write_string(out, text, len);
        text += len;
    }
}

static void write_job(FILE *out, const struct dropin_summary *summary)
{
    bool has_team = summary->team.size > 0, is_first = true;
    write_text_field(out, "release", DROPIN_RELEASE);
    write_text_field(out, "front_end", summary->front_end);
    write_text_field(out, "program", program_invocation_short_name);
    write_text_field(out, "forward", lmi_option_text(LMI_OPT_FORWARD));
    fprintf(out, "  \"ranks\": %d,\n  \"ranks_covered\": %d,\n", summary->size, summary->ranks_covered);
    if (summary->aborted)
        fprintf(out, "  \"aborted_by\": %d,\n", summary->rank);
    if (has_team) {
        fprintf(out, "  \"nodes\": %d,\n", summary->team.nodes);
        write_text_field(out, "transports", summary->team.transports);
    }
    fputs("  \"notes\": [", out);
    write_note_items(out, has_team ? summary->team.notes : "", &is_first);
    write_note_items(out, summary->notes, &is_first);
    fputs("],\n  ", out);
    write_spread(out, "wall_ns", summary->least.wall_ns, summary->most.wall_ns, summary->total.wall_ns);
    fprintf(out, ",\n  \"handled\": %" PRId64 ",\n  \"forwarded\": %" PRId64 ",\n", summary->most.handled,
            summary->most.forwarded);
}

static void write_reasons(FILE *out, const struct dropin_figures *most)
{
    bool is_first = true;
    fputs("  \"reasons\": [", out);
    for (int function = 0; function < DROPIN_FUNCTIONS; function++) {
        for (int reason = DROPIN_HANDLED + 1; reason < DROPIN_REASONS; reason++) {
            if (most->outcomes[function][reason] == 0)
                continue;
            begin_item(out, &is_first);
            fprintf(out, "{\"function\": \"%s\", \"calls\": %" PRId64 ", \"reason\": ", dropin_function_names[function],
                    most->outcomes[function][reason]);
            write_string(out, dropin_reason_texts[reason], strlen(dropin_reason_texts[reason]));
            fputc('}', out);
        }
    }
    fputs("],\n", out);
}

static void write_row(FILE *out, const struct dropin_summary *summary, int function, int size_class)
{
    const struct dropin_cell *least = &summary->least.cells[function][size_class],
                             *most = &summary->most.cells[function][size_class],
                             *total = &summary->total.cells[function][size_class];
    fprintf(out, "{\"function\": \"%s\", \"from_bytes\": %zu, \"to_bytes\": ", dropin_function_names[function],
            dropin_class_least(size_class));
    if (size_class == DROPIN_SIZE_CLASSES - 1)
        fputs("null", out);
    else
        fprintf(out, "%zu", dropin_class_most(size_class));
    fprintf(out,
            ", \"size_is_shared\": %s, \"blocking\": %s,\n     \"ranks\": %" PRId64 ", \"forwarded\": %" PRId64 ", ",
            dropin_size_is_shared(function) ? "true" : "false", function < DROPIN_FORM_POSTED ? "true" : "false",
            total->ranks, total->forwarded);
    write_spread(out, "calls", least->calls, most->calls, total->calls);
    fputs(",\n     ", out);
    write_spread(out, "ns", least->ns, most->ns, total->ns);
    fputc('}', out);
}

void dropin_report_write_json(FILE *out, const struct dropin_summary *summary)
{
    fprintf(out, "{\n  \"kind\": \"lmngr report\",\n  \"format\": %d,\n", FORMAT);
    write_job(out, summary);
    write_reasons(out, &summary->most);
    bool is_first = true;
    fputs("  \"collectives\": [", out);
    for (int function = 0; function < DROPIN_FUNCTIONS; function++) {
        for (int size_class = 0; size_class < DROPIN_SIZE_CLASSES; size_class++) {
            if (summary->total.cells[function][size_class].calls == 0)
                continue;
            begin_item(out, &is_first);
            write_row(out, summary, function, size_class);
        }
    }
    fputs("]\n}\n", out);
}
