/* Which queue a frame is steered to. */
#include "ethernet.h"

static struct queue *near, *queues[4];
static const uint8_t *mac;

static void prepare(void) {
    near = new_qp(open_end(0), 0, 0);
    FOR_EACH(queue, queues)
        post_receives(*queue = new_qp(open_end(1), 0, 0), DEPTH);
    mac = queues[0]->end->mac;
}

/* `reached` has the digits of the queues that get it. Returns the last one's tag. */
#define EXPECT(reached, ...) \
    (note("line %d", __LINE__), expect(reached, (struct headers){__VA_ARGS__}))
static uint32_t expect(const char *reached, struct headers headers) {
    headers.to = headers.to ?: mac;
    struct frame frame = build(headers, 128);
    uint32_t tag = 0;
    send_frame(near, &frame);
    for (size_t index = 0; index < COUNT(queues); index++) {
        if (strchr(reached, '0' + index))
            tag = expect_frame(queues[index], &frame).tag;
        expect_nothing(queues[index]);
    }
    return tag;
}

#define ATTRIBUTES(...) ((struct ibv_flow_attr){__VA_ARGS__})
#define TRY_RULE(queue, specs, count, ...) \
    try_flow(queues[queue]->qp, ATTRIBUTES(__VA_ARGS__), &(specs), sizeof(specs), count)
#define RULE(...) MADE(TRY_RULE(__VA_ARGS__))

static struct ibv_flow_spec_tcp_udp to_port(enum ibv_flow_spec_type protocol, uint16_t port) {
    return (struct ibv_flow_spec_tcp_udp){
        protocol, sizeof(struct ibv_flow_spec_tcp_udp), {htons(port), 0}, {0xffff, 0}};
}

void filters(void) {
    prepare();
    struct ibv_flow_spec_eth vlan = to_mac(mac);
    vlan.val.vlan_tag = htons(5), vlan.mask.vlan_tag = htons(0xfff);
    struct ibv_flow *flow = RULE(0, vlan, 1, 0);
    EXPECT("0", .vlan = 0xe005);
    EXPECT("", .vlan = 6);
    EXPECT("", .vlan = 5, .to = GROUP);
    EXPECT("", 0);
    OK(ibv_destroy_flow(flow));
    EXPECT("", .vlan = 5);

    struct {
        struct ibv_flow_spec_ipv4 ip;
        struct ibv_flow_spec_tcp_udp ports;
    } four = {{IBV_FLOW_SPEC_IPV4, sizeof four.ip, .val.dst_ip = htonl(0x0a000010),
               .mask.dst_ip = htonl(0xfffffff0)},
              to_port(IBV_FLOW_SPEC_UDP, 53)};
    RULE(0, four, 2, 0);
    four.ports.type = IBV_FLOW_SPEC_TCP;
    RULE(1, four, 2, 0);
    struct ibv_flow_spec_ipv6 six = {IBV_FLOW_SPEC_IPV6, sizeof six,
                                     .val.src_ip = {0xfd, [15] = 9}};
    memset(six.mask.src_ip, 0xff, 16);
    six.val.flow_label = htonl(0x12345), six.mask.flow_label = htonl(0xfffff);
    RULE(2, six, 1, 0);
    struct ibv_flow_spec_tcp_udp from_port = {
        IBV_FLOW_SPEC_UDP, sizeof from_port, .val.src_port = htons(7), .mask.src_port = 0xffff};
    RULE(3, from_port, 1, 0);

    EXPECT("0", .destination = 0x1f, .destination_port = 53);
    EXPECT("0", .destination = 0x10, .destination_port = 53, .vlan = 9);
    EXPECT("1", .destination = 0x11, .destination_port = 53, .tcp = true);
    EXPECT("", .destination = 0x20, .destination_port = 53);
    EXPECT("", .destination = 0x11, .source_port = 53);
    EXPECT("", .destination = 0x11, .destination_port = 53, .ipv6 = true);
    EXPECT("2", .source = 9, .ipv6 = true);
    EXPECT("", .source = 9);
    EXPECT("3", .source_port = 7);
    EXPECT("3", .source_port = 7, .ipv6 = true);
    EXPECT("", .source_port = 7, .tcp = true);
}

void priorities(void) {
    prepare();
    struct ibv_flow_spec_eth own = to_mac(mac), group = to_mac(GROUP);
    struct ibv_flow_spec_tcp_udp port = to_port(IBV_FLOW_SPEC_UDP, 80);
    RULE(0, own, 1, .priority = 5);
    struct ibv_flow *first = RULE(1, port, 1, .priority = 4);
    EXPECT("0", 0);
    EXPECT("1", .destination_port = 80);

    /* Equal rules share a frame, a queue gets it once, and one that does not trap takes a copy. */
    RULE(2, own, 1, .priority = 5);
    RULE(2, own, 1, .priority = 5);
    EXPECT("02", 0);
    struct ibv_flow *copying =
        RULE(3, own, 1, .priority = 4, .flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP);
    EXPECT("023", 0);
    EXPECT("13", .destination_port = 80);
    OK(ibv_destroy_flow(copying));

    /* Rules for groups come after all others, whatever their priority. */
    RULE(3, group, 1, .priority = 0);
    EXPECT("1", .to = GROUP, .destination_port = 80);
    OK(ibv_destroy_flow(first));
    EXPECT("3", .to = GROUP, .destination_port = 80);
    EXPECT("02", .destination_port = 80);
}

void special_rules(void) {
    prepare();
    struct {
        struct ibv_flow_spec_tcp_udp port;
        struct ibv_flow_spec_action_tag tag;
    } tagging = {to_port(IBV_FLOW_SPEC_UDP, 1), {IBV_FLOW_SPEC_ACTION_TAG, sizeof tagging.tag, 77}};
    struct {
        struct ibv_flow_spec_tcp_udp port;
        struct ibv_flow_spec_action_drop drop;
    } dropping = {to_port(IBV_FLOW_SPEC_UDP, 2), {IBV_FLOW_SPEC_ACTION_DROP, sizeof dropping.drop}};
    RULE(0, tagging, 2, 0);
    RULE(0, dropping, 2, 0);
    MADE(try_flow(queues[1]->qp, ATTRIBUTES(.type = IBV_FLOW_ATTR_ALL_DEFAULT), NULL, 0, 0));
    MADE(try_flow(queues[2]->qp, ATTRIBUTES(.type = IBV_FLOW_ATTR_MC_DEFAULT), NULL, 0, 0));
    CHECK_EQ(EXPECT("0", .destination_port = 1), 77);
    EXPECT("", .destination_port = 2);
    CHECK_EQ(EXPECT("1", .to = STRANGER), 0);
    EXPECT("12", .to = GROUP);

    MADE(try_flow(queues[3]->qp, ATTRIBUTES(.type = IBV_FLOW_ATTR_SNIFFER), NULL, 0, 0));
    EXPECT("03", .destination_port = 1);
    EXPECT("3", .destination_port = 2);
    struct frame outbound = build((struct headers){.to = near->end->mac}, 64);
    send_frame(queues[0], &outbound);
    expect_frame(queues[3], &outbound);

    dropping.port = tagging.port;
    MADE(try_flow(near->qp, ATTRIBUTES(.flags = IBV_FLOW_ATTR_FLAGS_EGRESS), &dropping,
                  sizeof dropping, 2));
    EXPECT("", .destination_port = 1);
    EXPECT("13", .destination_port = 3);

    CHECK_ERRNO(!TRY_RULE(1, dropping, 2, 0), EEXIST);
    tagging.tag.tag_id++;
    CHECK_ERRNO(!TRY_RULE(1, tagging, 2, 0), EEXIST);
}

void bad_rules(void) {
    prepare();
    struct {
        struct ibv_flow_spec_eth ethernet;
        struct ibv_flow_spec_ipv4_ext ip;
        struct ibv_flow_spec_tcp_udp ports;
    } good = {to_mac(mac), {IBV_FLOW_SPEC_IPV4_EXT, sizeof good.ip, {0}, {0}},
              to_port(IBV_FLOW_SPEC_UDP, 1)},
      bad;
    OK(ibv_destroy_flow(RULE(0, good, 3, .priority = 15)));
    CHECK_ERRNO(!TRY_RULE(0, good, 3, .priority = 16), ENOMEM);
    CHECK_ERRNO(!TRY_RULE(0, good, 3, .port = 2), EINVAL);
    CHECK_ERRNO(!TRY_RULE(0, good, 3, .type = 9), EOPNOTSUPP);
    CHECK_ERRNO(!TRY_RULE(0, good, 3, .type = IBV_FLOW_ATTR_ALL_DEFAULT,
                          .flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP),
                EINVAL);
    bad = good, bad.ethernet.val.src_mac[0] = 2;
    CHECK_ERRNO(!TRY_RULE(0, bad, 3, 0), EINVAL);
    bad = good, bad.ethernet.val.ether_type = htons(0x86dd), bad.ethernet.mask.ether_type = 0xffff;
    CHECK_ERRNO(!TRY_RULE(0, bad, 3, 0), EINVAL);
    bad = good, bad.ip.val.proto = IPPROTO_TCP, bad.ip.mask.proto = 0xff;
    CHECK_ERRNO(!TRY_RULE(0, bad, 3, 0), EINVAL);
    bad = good, bad.ip.mask.ttl = 0xff;
    CHECK_ERRNO(!TRY_RULE(0, bad, 3, 0), EOPNOTSUPP);
    bad = good, bad.ports.type |= IBV_FLOW_SPEC_INNER;
    CHECK_ERRNO(!TRY_RULE(0, bad, 3, 0), EOPNOTSUPP);
    EXPECT("", .destination_port = 1);
}

/* The start of the firmware's fte_match_param. */
struct match {
    size_t size;
    uint8_t bytes[128];
};
enum { SOURCE_MAC = 0, UDP_DESTINATION = 30, MISCELLANEOUS = 64, OUTER_HEADERS = 1 };

static struct mlx5dv_flow_matcher *new_matcher(int priority, struct match mask, int criteria) {
    struct mlx5dv_flow_matcher_attr attributes = {
        .priority = priority, .match_criteria_enable = criteria, .match_mask = (void *)&mask};
    return mlx5dv_create_flow_matcher(queues[0]->end->context, &attributes);
}

static struct ibv_flow *add(struct mlx5dv_flow_matcher *matcher, struct match value, int count,
                            struct mlx5dv_flow_action_attr *actions) {
    return MADE(mlx5dv_create_flow(matcher, (void *)&value, count, actions));
}

void matchers(void) {
    prepare();
    struct mlx5dv_flow_action_attr deliver[] = {
        {MLX5DV_FLOW_ACTION_DEST_IBV_QP, .qp = queues[0]->qp},
        {MLX5DV_FLOW_ACTION_TAG, .tag_value = 0xabcdef}};
    struct mlx5dv_flow_action_attr drop = {.type = MLX5DV_FLOW_ACTION_DROP},
                                   miss = {.type = MLX5DV_FLOW_ACTION_DEFAULT_MISS};
    struct mlx5dv_flow_matcher *by_port =
        MADE(new_matcher(0, (struct match){64, {[UDP_DESTINATION] = 0xff, 0xff}}, OUTER_HEADERS));
    struct mlx5dv_flow_matcher *by_sender =
        MADE(new_matcher(1, (struct match){8, {[SOURCE_MAC + 5] = 0xff}}, OUTER_HEADERS));
    struct ibv_flow *flow = add(by_sender, (struct match){8, {[SOURCE_MAC + 5] = 4}}, 2, deliver);
    add(by_port, (struct match){64, {[UDP_DESTINATION] = 1, 0}}, 1, &drop);
    add(by_port, (struct match){64, {[UDP_DESTINATION] = 2, 0}}, 1, &miss);
    MADE(try_flow(queues[1]->qp, ATTRIBUTES(.type = IBV_FLOW_ATTR_ALL_DEFAULT), NULL, 0, 0));

    CHECK_EQ(EXPECT("0", .source = 4), 0xabcdef);
    EXPECT("1", .source = 5);
    EXPECT("", .source = 4, .destination_port = 0x100);
    EXPECT("1", .source = 4, .destination_port = 0x200);

    CHECK_EQ(mlx5dv_destroy_flow_matcher(by_sender), EBUSY);
    OK(ibv_destroy_flow(flow) || mlx5dv_destroy_flow_matcher(by_sender));
    EXPECT("1", .source = 4);
    CHECK_ERRNO(!new_matcher(0, (struct match){128, {[MISCELLANEOUS + 24] = 0xff}}, 2), EOPNOTSUPP);
}
