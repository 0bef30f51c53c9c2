/* For compare.py: blocks moved with no library in the way, and the receiver's reading of them. */
#include <stdint.h>
#include <string.h>
#include <sys/uio.h>

void bare_copy(char *out, const uint64_t *out_offsets, const char *in, const uint64_t *in_offsets, size_t count,
               size_t len);
int bare_socket(int fd, int sends, char *base, const uint64_t *offsets, size_t count, size_t len);
uint64_t bare_sum(const char *base, const uint64_t *offsets, size_t count, size_t len);

void bare_copy(char *out, const uint64_t *out_offsets, const char *in, const uint64_t *in_offsets, size_t count,
               size_t len)
{
    for (size_t i = 0; i < count; i++)
        memcpy(out + out_offsets[i], in + in_offsets[i], len);
}

int bare_socket(int fd, int sends, char *base, const uint64_t *offsets, size_t count, size_t len)
{
    enum { PIECES = 256 };
    for (size_t done = 0; done < count * len;) {
        struct iovec pieces[PIECES];
        int used = 0;
        for (size_t i = done / len, skip = done % len; i < count && used < PIECES; i++, skip = 0)
            pieces[used++] = (struct iovec){base + offsets[i] + skip, len - skip};
        ssize_t moved = sends ? writev(fd, pieces, used) : readv(fd, pieces, used);
        if (moved <= 0)
            return -1;
        done += (size_t)moved;
    }
    return 0;
}

/* It reads a word of every cache line, and depends on the blocks' order. */
uint64_t bare_sum(const char *base, const uint64_t *offsets, size_t count, size_t len)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++, sum *= 3) {
        for (size_t at = 0; at < len; at += 64) {
            uint64_t word;
            memcpy(&word, base + offsets[i] + at, sizeof word);
            sum += word;
        }
    }
    return sum;
}
