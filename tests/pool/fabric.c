/* Real writes through libfabric's tcp and shm providers, between two domains of this process. */
#include "tests/pool/support.h"

#include <lmngr/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sched.h>
#include <stdlib.h>

enum { BLOCK_BYTES = 16 * KIB, BLOCKS = 7, USUAL = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY };

/* FI_MR_BASIC, whose name libfabric 2 deprecates. Only with it does tcp use addresses and keys of its own. */
enum { BASIC = 1 };

TestSuite(fabric, .timeout = 200);

static struct side {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    lmngr_nc *nc;
} out, in;
static fi_addr_t peer;

static void open_side(struct side *side, const char *provider, int mode)
{
    setenv("FI_TCP_IFACE", "lo", 1);
    setenv("FI_PROVIDER", strcmp(provider, "shm") == 0 ? "shm" : "tcp,ofi_rxm", 1);
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = mode;
    hints->fabric_attr->prov_name = strdup(provider);
    CHECK(fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &side->info) == 0);
    fi_freeinfo(hints);
    CHECK(fi_fabric(side->info->fabric_attr, &side->fabric, NULL) == 0);
    CHECK(fi_domain(side->fabric, side->info, &side->domain, NULL) == 0);
    CHECK(fi_av_open(side->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &side->av, NULL) == 0);
    CHECK(fi_cq_open(side->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &side->cq, NULL) == 0);
    CHECK(fi_endpoint(side->domain, side->info, &side->ep, NULL) == 0);
    CHECK(fi_ep_bind(side->ep, &side->av->fid, 0) == 0);
    CHECK(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV) == 0 && fi_enable(side->ep) == 0);
    lmngr_fabric_params params = {sizeof params, side->ep, 3 * BLOCK_BYTES};
    OK(lmngr_nc_from_domain(side->domain, side->info, &params, &side->nc));
    CHECK(lmngr_nc_domain(side->nc) == side->domain && strstr(lmngr_nc_name(side->nc), provider));
}

/* A domain that still has a registration cannot be closed. */
static void close_side(const struct side *side)
{
    OK(lmngr_nc_destroy(side->nc));
    struct fid *parts[] = {&side->ep->fid, &side->cq->fid, &side->av->fid, &side->domain->fid, &side->fabric->fid};
    for (size_t i = 0; i < LMI_COUNT(parts); i++)
        CHECK(fi_close(parts[i]) == 0);
    fi_freeinfo(side->info);
}

static void connect_sides(const char *provider, int mode)
{
    open_side(&out, provider, mode);
    open_side(&in, provider, mode);
    char name[256];
    size_t len = sizeof name;
    CHECK(fi_getname(&in.ep->fid, name, &len) == 0 && fi_av_insert(out.av, name, 1, &peer, 0, NULL) == 1);
}

static bool progress(void)
{
    struct fi_cq_entry entry;
    CHECK(fi_cq_read(in.cq, &entry, 1) == -FI_EAGAIN);
    ssize_t found = fi_cq_read(out.cq, &entry, 1);
    CHECK(found == 1 || found == -FI_EAGAIN);
    sched_yield();
    return found == 1;
}

static void write_to(void *source, void *handle, size_t len, uint64_t addr, uint64_t key)
{
    void *local = fi_mr_desc(handle);
    struct fi_msg_rma write = {&(struct iovec){source, len},         &local, 1,    peer,
                               &(struct fi_rma_iov){addr, len, key}, 1,      NULL, 0};
    ssize_t result;
    while ((result = fi_writemsg(out.ep, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE)) == -FI_EAGAIN)
        progress();
    CHECK(result == 0);
    while (!progress())
        ;
}

static void *fill(const lmngr_block *block, uint64_t seed)
{
    unsigned char *bytes = lmngr_block_addr(block);
    for (size_t i = 0; i < BLOCK_BYTES; i++)
        bytes[i] = (unsigned char)draw(&seed, 256);
    return bytes;
}

static void write_to_blocks(lmngr_pool *pool, lmngr_block *source)
{
    lmngr_block *blocks[BLOCKS];
    lmngr_pool_region regions[BLOCKS + 1] = {{.struct_size = sizeof regions[0]}};
    size_t count, region, offset;
    OK(lmngr_alloc_bulk(pool, blocks, BLOCKS));
    OK(lmngr_list_regions(pool, in.nc, regions, BLOCKS + 1, &count));
    CHECK(count == 3);
    for (size_t i = 0; i < BLOCKS; i++) {
        lmngr_fabric_desc desc;
        OK(lmngr_fabric_describe_block(blocks[i], in.nc, &desc));
        OK(lmngr_block_region(blocks[i], in.nc, &region, &offset));
        CHECK(desc.addr == regions[region].remote_addr + offset && desc.key == regions[region].key);
        CHECK(desc.len == BLOCK_BYTES && desc.access == (LMNGR_ACCESS_REMOTE_READ | LMNGR_ACCESS_REMOTE_WRITE));
        write_to(fill(source, i), lmngr_block_handle(source, out.nc), desc.len, desc.addr, desc.key);
        CHECK(memcmp(lmngr_block_addr(source), lmngr_block_addr(blocks[i]), BLOCK_BYTES) == 0);
    }
    OK(lmngr_free_bulk(blocks, BLOCKS));
}

static void write_through_cache(lmngr_rcache *cache, lmngr_block *source, char *target, size_t len)
{
    lmngr_reg *reg;
    lmngr_fabric_desc desc;
    OK(lmngr_rcache_get(cache, target, len, LMNGR_ACCESS_REMOTE_WRITE, &reg));
    for (size_t done = 0; done < len; done += desc.len) {
        OK(lmngr_fabric_describe_reg(reg, in.nc, target + done, lmi_min(len - done, BLOCK_BYTES), &desc));
        write_to(fill(source, done), lmngr_block_handle(source, out.nc), desc.len, desc.addr, desc.key);
        CHECK(memcmp(lmngr_block_addr(source), target + done, desc.len) == 0);
    }
    FAILS(LMNGR_ERR_ARG, lmngr_fabric_describe_reg(reg, in.nc, target, lmngr_reg_len(reg) + 1, &desc), "run past");
    lmngr_rcache_put(reg);
}

static void write_everywhere(const char *provider, int mode, bool by_offset)
{
    connect_sides(provider, mode);
    lmngr_pool *pool = MAKE_POOL(.block_size = BLOCK_BYTES, .list_size = BLOCKS + 1);
    lmngr_rcache *cache;
    OK(lmngr_append_nc(pool, out.nc));
    OK(lmngr_append_nc(pool, in.nc));
    OK(lmngr_rcache_create(NULL, &cache));
    OK(lmngr_rcache_append_nc(cache, in.nc));
    lmngr_block *source = take(pool);
    lmngr_fabric_desc desc;
    OK(lmngr_fabric_describe_block(source, in.nc, &desc));
    CHECK(desc.addr == (by_offset ? 0 : (uintptr_t)lmngr_block_addr(source)));

    write_to_blocks(pool, source);
    char *heap = malloc(10 * BLOCK_BYTES);
    write_through_cache(cache, source, heap + 777, 9 * BLOCK_BYTES);
    lmngr_block *inner = take(pool);
    write_through_cache(cache, source, (char *)lmngr_block_addr(inner) + 5000, 1000);

    OK(lmngr_rcache_destroy(cache));
    free(heap);
    OK(lmngr_free_bulk((lmngr_block *[]){source, inner}, 2));
    OK(lmngr_destroy(pool));
    close_side(&out);
    close_side(&in);
}

Test(fabric, tcp_with_offsets_and_our_keys)
{
    write_everywhere("tcp", 0, true);
}

Test(fabric, tcp_with_addresses_and_its_own_keys)
{
    write_everywhere("tcp", BASIC, false);
}

Test(fabric, shm_with_addresses_and_our_keys)
{
    write_everywhere("shm", USUAL, false);
}

Test(fabric, the_programs_keys_are_passed_over_and_a_clash_is_told_in_libfabrics_words)
{
    open_side(&in, "tcp", 0);
    lmngr_nc *narrow;
    in.info->domain_attr->mr_key_size = 1;
    OK(lmngr_nc_from_domain(in.domain, in.info, NULL, &narrow));
    static char bytes[1];
    struct fid_mr *taken[255];
    for (uint64_t key = 0; key < LMI_COUNT(taken); key++)
        CHECK(fi_mr_reg(in.domain, bytes, 1, FI_REMOTE_WRITE, 0, key, 0, &taken[key], NULL) == 0);
    lmngr_pool *pool = make_pool(NULL);
    OK(lmngr_append_nc(pool, narrow));
    FAILS(LMNGR_ERR_REGISTER, lmngr_init(pool), fi_strerror(FI_ENOKEY));
    CHECK(fi_close(&taken[100]->fid) == 0);
    lmngr_block *block = take(pool);
    CHECK(fi_mr_key(lmngr_block_handle(block, narrow)) == 100 && query(pool).pinned_bytes == 0);
    OK(lmngr_free(block));
    OK(lmngr_destroy(pool));
    OK(lmngr_nc_destroy(narrow));
    for (size_t key = 0; key < LMI_COUNT(taken); key++)
        CHECK(key == 100 || fi_close(&taken[key]->fid) == 0);
    close_side(&in);
}

/* ---- Modes that only hardware has. This domain records what is done to its one region. ---- */

static struct fid_ep endpoint;
static char calls[8];
static int enable_result;

static int note(char call)
{
    calls[strlen(calls)] = call;
    return 0;
}

static int close_region(struct fid *fid)
{
    (void)fid;
    return note('c');
}

static int bind_region(struct fid *fid, struct fid *to, uint64_t flags)
{
    (void)fid, (void)flags;
    return note(to == &endpoint.fid ? 'b' : '?');
}

static int control_region(struct fid *fid, int command, void *arg)
{
    (void)fid, (void)arg;
    return note(command == FI_ENABLE ? 'e' : '?') + enable_result;
}

static int register_region(struct fid *fid, const void *addr, size_t len, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **mr, void *context)
{
    (void)fid, (void)addr, (void)len, (void)offset, (void)key, (void)flags, (void)context;
    static struct fi_ops ops = {.close = close_region, .bind = bind_region, .control = control_region};
    static struct fid_mr region = {.fid.ops = &ops};
    *mr = &region;
    return note(access == (FI_SEND | FI_WRITE | FI_REMOTE_READ) ? 'r' : '?');
}

Test(fabric, hardware_modes_are_honoured_or_refused_by_name)
{
    struct fid_domain domain = {.mr = &(struct fi_ops_mr){.reg = register_region}};
    struct fi_domain_attr attr = {.mr_mode = FI_MR_MMU_NOTIFY};
    struct fi_info info = {.domain_attr = &attr};
    lmngr_nc *nc;
    GIVES(LMNGR_ERR_ARG, lmngr_nc_from_domain(NULL, &info, NULL, &nc));
    FAILS(LMNGR_ERR_UNSUPPORTED, lmngr_nc_from_domain(&domain, &info, NULL, &nc), "FI_MR_MMU_NOTIFY");
    attr.mr_mode = FI_MR_ENDPOINT | FI_MR_RAW | FI_MR_ALLOCATED;
    FAILS(LMNGR_ERR_ARG, lmngr_nc_from_domain(&domain, &info, NULL, &nc), "lmngr_fabric_params.ep");
    OK(lmngr_nc_from_domain(&domain, &info, &(lmngr_fabric_params){sizeof(lmngr_fabric_params), &endpoint, 0}, &nc));

    lmngr_pool *pool = MAKE_POOL(.list_size = 1, .access = LMNGR_ACCESS_READ | LMNGR_ACCESS_REMOTE_READ);
    OK(lmngr_append_nc(pool, nc));
    enable_result = -FI_EINVAL;
    GIVES(LMNGR_ERR_REGISTER, lmngr_init(pool));
    enable_result = 0;
    lmngr_block *block = take(pool);
    cr_assert_str_eq(calls, "rbecrbe");
    CHECK(query(pool).pinned_bytes == 64 * KIB);
    lmngr_fabric_desc desc;
    FAILS(LMNGR_ERR_UNSUPPORTED, lmngr_fabric_describe_block(block, nc, &desc), "fi_mr_raw_attr");
    GIVES(LMNGR_ERR_ARG, lmngr_fabric_describe_block(block, NULL, &desc));
    OK(lmngr_free(block));
    calls[0] = calls[1] = '\0';
    OK(lmngr_destroy(pool));
    cr_assert_str_eq(calls, "c");
    OK(lmngr_nc_destroy(nc));
}
