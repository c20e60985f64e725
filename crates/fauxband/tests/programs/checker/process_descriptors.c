/* The device's descriptors are ordinary ones, and the program owns every other number. */
#include "checker.h"

#include <dirent.h>
#include <sys/resource.h>
#include <sys/stat.h>

/* Uses each descriptor: commands, a completion event, traffic and an asynchronous event. */
static void verify_descriptors_work(struct end *end) {
    OK(ibv_req_notify_cq(end->recv_cq, 0));
    verify_both_ways(end);
    expect_cq_event(end->recv_cq);
    struct end *fresh = CONNECTED(.srq = srq_create(4, 1));
    verify_traffic(fresh);
    rendezvous();
    end_move(fresh, IBV_QPS_ERR);
    expect_async_event(IBV_EVENT_QP_LAST_WQE_REACHED, fresh->qp);
    end_destroy(fresh);
}

static int duplicate(int descriptor, int way) {
    switch (way) {
    case 0:
        return dup(descriptor);
    case 1:
        return dup2(descriptor, SYS(open("/dev/null", O_RDONLY)));
    case 2:
        return dup3(descriptor, SYS(open("/dev/null", O_RDONLY)), O_CLOEXEC);
    case 3:
        return fcntl(descriptor, F_DUPFD, 300);
    default:
        return fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    }
}

PAIR(process, duplicates_outlive_the_original_descriptors) {
    struct end *end = CONNECTED(.channel = true);
    int *descriptors[] = {&end->pd->context->cmd_fd, &end->pd->context->async_fd,
                          &end->channel->fd};
    for (int way = 0; way < 5; way++) {
        FOR_EACH(descriptor, descriptors) {
            int original = **descriptor;
            **descriptor = SYS(duplicate(original, way));
            OK(close(original));
        }
        struct stat status;
        OK(fstat(end->pd->context->cmd_fd, &status));
        CHECK(S_ISCHR(status.st_mode));
        verify_descriptors_work(end);
    }
}

SOLO(process, replaced_descriptor_is_no_longer_the_device) {
    struct ibv_context *context = adapter()->context;
    struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
    int pipe_ends[2];
    char text[64] = "not a command", echo[64];
    OK(pipe(pipe_ends));
    SYS(dup2(pipe_ends[1], context->cmd_fd));
    OK(close(channel->fd));
    CHECK_EQ(fcntl(pipe_ends[0], F_DUPFD, channel->fd), channel->fd);
    CHECK_EQ(write(context->cmd_fd, text, sizeof text), sizeof text);
    CHECK_EQ(read(channel->fd, echo, sizeof echo), sizeof echo);
    CHECK(memcmp(text, echo, sizeof text) == 0);
}

static bool is_known(const struct end *end, int number) {
    return number <= STDERR_FILENO || number == peer_socket() || number == end->channel->fd ||
           number == end->pd->context->cmd_fd || number == end->pd->context->async_fd;
}

PAIR(process, closing_every_other_descriptor_leaves_verbs_working) {
    struct end *end = CONNECTED(.channel = true);
    for (int way = 0; way < 3; way++) {
        int highest_known = 0;
        for (int number = 0; number < 2048; number++) {
            if (is_known(end, number))
                highest_known = number;
            else if (way == 0)
                close(number);
            else if (way == 1)
                OK(close_range(number, number, 0));
        }
        closefrom(highest_known + 1);
        verify_descriptors_work(end);
    }
}

/* Every low number, and whichever higher ones are open. */
static size_t list_numbers(int *numbers, size_t room) {
    enum { LOW = 256 };
    size_t count = 0;
    for (; count < LOW; count++)
        numbers[count] = count;
    DIR *directory = MADE(opendir("/proc/self/fd"));
    for (struct dirent *entry; count < room && (entry = readdir(directory));)
        if (atoi(entry->d_name) >= LOW)
            numbers[count++] = atoi(entry->d_name);
    OK(closedir(directory));
    return count;
}

PAIR(process, dup2_over_every_other_descriptor_leaves_verbs_working) {
    struct end *end = CONNECTED(.channel = true);
    verify_descriptors_work(end);
    int decoy = SYS(memfd_create("decoy", 0)), numbers[512];
    size_t count = list_numbers(numbers, COUNT(numbers));
    for (size_t i = 0; i < count; i++)
        if (!is_known(end, numbers[i]))
            CHECK_EQ(dup2(decoy, numbers[i]), numbers[i]);
    verify_descriptors_work(end);

    /* Nobody wrote to the decoy, or took one of its numbers back. */
    struct stat expected, actual;
    OK(fstat(decoy, &expected));
    CHECK_EQ(expected.st_size, 0);
    for (size_t i = 0; i < count; i++) {
        OK(fstat(numbers[i], &actual));
        CHECK(is_known(end, numbers[i]) || actual.st_ino == expected.st_ino);
    }
}

PAIR(process, imported_device_shares_the_objects_of_the_original) {
    NEEDS(CONNECTX);
    struct end *end = CONNECTED();
    struct ibv_context *twin = MADE(ibv_import_device(SYS(dup(end->pd->context->cmd_fd))));
    struct ibv_pd *pd = MADE(ibv_import_pd(twin, end->pd->handle));
    struct ibv_mr *mr = MADE(ibv_import_mr(pd, end->local.mr->handle));
    CHECK_EQ(mr->lkey, end->local.mr->lkey);
    CHECK_EQ(mr->rkey, end->local.mr->rkey);
    CHECK_EQ(mr->length, end->local.length);
    ibv_unimport_mr(mr);

    buffer_register(&end->exposed, pd, end->exposed.iova, FULL_ACCESS);
    end_share_exposed(end);
    verify_traffic(end);
    buffer_register(&end->exposed, end->pd, end->exposed.iova, FULL_ACCESS);
    ibv_unimport_pd(pd);
    OK(ibv_close_device(twin));
    end_share_exposed(end);
    verify_traffic(end);
}

PAIR(process, thousand_qps_and_many_channels_fit_in_1024_descriptors) {
    enum { QPS = 1000, CHANNELS = 600, LENGTH = 100 };
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
    static struct end *ends[QPS];
    for (int i = 0; i < QPS; i++) {
        struct end *end = ends[i] = CONNECTED(.bytes = LENGTH, .depth = 1, .channel = i < CHANNELS);
        post_receive(end, i, 0, LENGTH);
        if (end->channel)
            OK(ibv_req_notify_cq(end->recv_cq, 0));
    }
    rendezvous();
    for (int i = 0; i < QPS; i++) {
        fill_pattern(ends[i]->local.bytes, LENGTH, i);
        POST(ends[i], .opcode = IBV_WR_SEND, .id = i, .length = LENGTH);
    }
    for (int i = 0; i < QPS; i++) {
        if (ends[i]->channel)
            expect_cq_event(ends[i]->recv_cq);
        expect_received(ends[i], i, IBV_WC_SUCCESS);
        expect_sent(ends[i], i, IBV_WC_SUCCESS);
        take_pattern(ends[i]->exposed.bytes, LENGTH, i);
    }
}
