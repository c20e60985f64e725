/*
 * Usage: deny_calls SET[,SET...] COMMAND [ARG...]
 *
 * Runs COMMAND under a seccomp filter that refuses sets of system calls, as container runtimes do:
 *
 *   process_vm  process_vm_readv and process_vm_writev
 *   ptrace      ptrace
 *   procmap     the ioctl PROCMAP_QUERY, which Linux has had since 6.11
 *   container   those calls about memory and processes that Docker's default profile refuses
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static const struct call {
	const char *set;
	int number, error;
	/* If not 0, the call is refused only with this second argument. */
	unsigned request;
} calls[] = {
	{ "process_vm", SYS_process_vm_readv, EPERM, 0 },
	{ "process_vm", SYS_process_vm_writev, EPERM, 0 },
	{ "ptrace", SYS_ptrace, EPERM, 0 },
	{ "procmap", SYS_ioctl, ENOTTY, 0xc0686611 },
	{ "container", SYS_bpf, EPERM, 0 },
	{ "container", SYS_clone3, ENOSYS, 0 },
	{ "container", SYS_io_uring_setup, EPERM, 0 },
	{ "container", SYS_kcmp, EPERM, 0 },
	{ "container", SYS_mbind, EPERM, 0 },
	{ "container", SYS_move_pages, EPERM, 0 },
	{ "container", SYS_open_by_handle_at, EPERM, 0 },
	{ "container", SYS_perf_event_open, EPERM, 0 },
	{ "container", SYS_pidfd_getfd, EPERM, 0 },
	{ "container", SYS_process_madvise, EPERM, 0 },
	{ "container", SYS_setns, EPERM, 0 },
	{ "container", SYS_unshare, EPERM, 0 },
	{ "container", SYS_userfaultfd, EPERM, 0 },
};

static void deny(const struct call *call)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call->number, 0, 2),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call->request, 1, !call->request),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | call->error),
	};
	struct sock_fprog filter = { .len = sizeof(rules) / sizeof(rules[0]), .filter = rules };

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		err(1, "installing the filter");

	/* A filter that let the call through would make every test behind it pass for nothing. */
	long second = call->request ? (long)call->request : -1L;

	if (syscall(call->number, -1L, second, -1L, -1L, -1L, -1L) != -1 || errno != call->error)
		errx(1, "the filter has no effect on call %d", call->number);
}

int main(int argc, char **argv)
{
	if (argc < 3)
		errx(2, "usage: deny_calls SET[,SET...] COMMAND [ARG...]");

	for (char *set; (set = strsep(&argv[1], ","));) {
		int denied = 0;

		for (size_t i = 0; i < sizeof(calls) / sizeof(calls[0]); i++) {
			if (!strcmp(calls[i].set, set)) {
				deny(&calls[i]);
				denied++;
			}
		}
		if (!denied)
			errx(2, "no set is named %s", set);
	}

	execvp(argv[2], argv + 2);
	err(127, "%s", argv[2]);
}
