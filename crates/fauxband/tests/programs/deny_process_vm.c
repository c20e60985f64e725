/*
 * Usage: deny_process_vm COMMAND [ARG...]
 *
 * Runs COMMAND with process_vm_readv and process_vm_writev failing with EPERM, as they do under
 * some container runtimes.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
	};
	struct sock_fprog filter = { .len = sizeof(rules) / sizeof(rules[0]), .filter = rules };

	if (argc < 2)
		errx(2, "usage: deny_process_vm COMMAND [ARG...]");
	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		err(1, "installing the filter");

	/* A filter that let the calls through would make every test behind it pass for nothing. */
	if (process_vm_readv(getpid(), NULL, 0, NULL, 0, 0) != -1 || errno != EPERM ||
	    process_vm_writev(getpid(), NULL, 0, NULL, 0, 0) != -1 || errno != EPERM)
		errx(1, "the filter has no effect");

	execvp(argv[1], argv + 1);
	err(127, "%s", argv[1]);
}
