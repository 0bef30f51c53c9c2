/* What the providers of real adapters demand. The UDP provider does the work, and is made as strict as they are. */
#include "tests/coll/harness/cases.h"

#include "net/ofi/provider.h"

static struct ofi_library real;
static struct fi_ops_fabric fabric_ops, real_fabric_ops;
static struct fi_ops_domain domain_ops, real_domain_ops;
static struct fi_ops_mr mr_ops, real_mr_ops;
static struct fi_ops region_ops, real_region_ops, endpoint_ops, real_endpoint_ops;
static int bound_regions, regions_ever, open_endpoints;
static uint32_t asked_version;

/* Slingshot's regions are bound to the endpoint, which refuses to close before them. */
static int bind_region(struct fid *fid, struct fid *to, uint64_t flags)
{
    (void)fid, (void)to, (void)flags;
    bound_regions++, regions_ever++;
    return 0;
}

static int enable_region(struct fid *fid, int command, void *arg)
{
    (void)fid, (void)arg;
    return command == FI_ENABLE ? 0 : -FI_ENOSYS;
}

static int close_region(struct fid *fid)
{
    bound_regions--;
    return real_region_ops.close(fid);
}

static int close_endpoint(struct fid *fid)
{
    if (bound_regions > 0)
        return -FI_EBUSY;
    open_endpoints--;
    return real_endpoint_ops.close(fid);
}

static int register_region(struct fid *fid, const void *addr, size_t len, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **mr, void *context)
{
    REQUIRE(!(access & (FI_REMOTE_READ | FI_REMOTE_WRITE)), "a peer was given a right");
    int code = real_mr_ops.reg(fid, addr, len, access, offset, key, flags, mr, context);
    REQUIRE(code == 0, "cannot register");
    region_ops = real_region_ops = *(*mr)->fid.ops;
    region_ops.bind = bind_region;
    region_ops.control = enable_region;
    region_ops.close = close_region;
    (*mr)->fid.ops = &region_ops;
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
    REQUIRE(real_domain_ops.endpoint(domain, info, ep, context) == 0, "cannot open an endpoint");
    endpoint_ops = real_endpoint_ops = *(*ep)->fid.ops;
    endpoint_ops.close = close_endpoint;
    (*ep)->fid.ops = &endpoint_ops;
    open_endpoints++;
    return 0;
}

/* As Omni-Path's opx did before 1.21. */
static int open_vector(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *context)
{
    return attr->type == FI_AV_UNSPEC ? -FI_EINVAL : real_domain_ops.av_open(domain, attr, av, context);
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
    REQUIRE(real_fabric_ops.domain(fabric, info, domain, context) == 0, "cannot open a domain");
    info->domain_attr->mr_mode |= FI_MR_ENDPOINT;
    domain_ops = real_domain_ops = *(*domain)->ops;
    domain_ops.endpoint = open_endpoint;
    domain_ops.av_open = open_vector;
    mr_ops = real_mr_ops = *(*domain)->mr;
    mr_ops.reg = register_region;
    (*domain)->ops = &domain_ops;
    (*domain)->mr = &mr_ops;
    return 0;
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
    REQUIRE(real.fabric(attr, fabric, context) == 0, "cannot open a fabric");
    fabric_ops = real_fabric_ops = *(*fabric)->ops;
    fabric_ops.domain = open_domain;
    (*fabric)->ops = &fabric_ops;
    return 0;
}

static int list_providers(uint32_t version, const char *node, const char *service, uint64_t flags,
                          const struct fi_info *hints, struct fi_info **info)
{
    return real.getinfo(asked_version = version, node, service, flags, hints, info);
}

static void work_under_a_strict_provider(struct rank *self)
{
    set_option("LMNGR_OFI_PROVIDER", "udp"); /* the TCP one of libfabric 1.17 crashes after a cancel */
    MUST(net_ofi_library_load());
    real = net_ofi_library;
    net_ofi_library.fabric = open_fabric;
    net_ofi_library.getinfo = list_providers;
    run_mix(self, rank_join(self), 8, MIB);
    REQUIRE(regions_ever > 0 && bound_regions == 0 && open_endpoints == 0, "%d regions and %d endpoints stay",
            bound_regions, open_endpoints);
    REQUIRE(asked_version == least(real.version(), FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)),
            "the interface %#x was asked for", asked_version);
}

static void the_rules_of_slingshot_opx_and_efa_are_kept(void)
{
    job_run(&(struct job){.ranks = 2, .layout.nodes = "1"}, work_under_a_strict_provider);
}

static void ranks_take_turns_among_equal_adapters(void)
{
    static char *const names[][2] = {
        {"tcp", "eth0"}, {"cxi", "cxi0"}, {"cxi", "cxi0"}, {"cxi", "cxi1"}, {"cxi", "cxi2"}};
    struct fi_fabric_attr fabrics[COUNT(names)];
    struct fi_domain_attr domains[COUNT(names)];
    struct fi_info infos[COUNT(names)];
    for (size_t i = 0; i < COUNT(names); i++) {
        fabrics[i] = (struct fi_fabric_attr){.prov_name = names[i][0]};
        domains[i] = (struct fi_domain_attr){.name = names[i][1]};
        infos[i] = (struct fi_info){.next = i + 1 < COUNT(names) ? &infos[i + 1] : NULL,
                                    .domain_attr = &domains[i],
                                    .fabric_attr = &fabrics[i]};
    }
    static const size_t turns[] = {1, 3, 4, 1};
    for (int rank = 0; rank < 4; rank++) {
        REQUIRE(net_ofi_choose(infos, "", "", rank) == &infos[turns[rank]], "local rank %d has the wrong one", rank);
        REQUIRE(net_ofi_choose(infos, "", "cxi2,cxi0", rank) == &infos[4], "the option was not obeyed");
    }
    REQUIRE(!net_ofi_choose(infos, "efa opx", "", 0), "another provider was taken");
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(the_rules_of_slingshot_opx_and_efa_are_kept),
                                             CASE(ranks_take_turns_among_equal_adapters)};
    return run_cases(argc, argv, cases, COUNT(cases));
}
