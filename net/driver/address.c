#include "net/driver/address.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

static uint64_t checksum_of(const struct net_address *address)
{
    uint64_t words[offsetof(struct net_address, checksum) / sizeof(uint64_t)];
    memcpy(words, address, sizeof words);
    return net_proof(&(struct net_secret){{0}}, words, LMI_COUNT(words));
}

void net_address_of_rank(struct net_address *address, uint64_t id, int rank)
{
    address->layout = NET_LAYOUT;
    address->id = id;
    snprintf(address->name, sizeof address->name, "rank %d", rank);
}

void net_address_seal(struct net_address *address)
{
    address->checksum = checksum_of(address);
}

/* It goes into messages, so it must end and hold no control characters. */
static bool is_text(const char *text, size_t room)
{
    size_t len = 0;
    while (len < room && !iscntrl((unsigned char)text[len]))
        len++;
    return len < room && text[len] == '\0';
}

static bool is_sound(const struct net_address *address)
{
    for (uint32_t i = 0; i < address->ip_count; i++)
        if (i == NET_MOST_IPS || address->ips[i].rail >= NET_MOST_RAILS)
            return false;
    return address->checksum == checksum_of(address) && is_text(address->name, sizeof address->name) &&
           is_text(address->fabric.provider, sizeof address->fabric.provider);
}

lmngr_status net_address_read(const void *bytes, size_t len, struct net_address *address)
{
    struct net_address read = {0};
    if (bytes)
        memcpy(&read, bytes, lmi_min(len, sizeof read));
    if (read.layout != NET_LAYOUT && read.layout >> 16 == NET_LAYOUT >> 16)
        return LMI_FAIL(LMNGR_ERR_MISMATCH,
                        "the address is of another release of lmngr; use one release on both sides");
    if (read.layout != NET_LAYOUT || len != sizeof read || !is_sound(&read))
        return LMI_FAIL(LMNGR_ERR_ARG,
                        "these %zu bytes are no agent's address, or a damaged one; pass on all %zu bytes unchanged",
                        len, sizeof read);
    *address = read;
    return LMNGR_OK;
}
