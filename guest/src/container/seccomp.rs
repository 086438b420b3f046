//! The system calls of a container.
//!
//! Most of what is dangerous needs a capability that commands do not have. This filter closes what
//! needs none, and all that is newer than it knows. It is written by hand to stay a few dozen
//! instructions: the kernel compiles it for every container, and keeps a copy for each.

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW,
    SECCOMP_RET_ERRNO, c_long, sock_filter,
};

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// Offsets in `seccomp_data`. The last is the low half of the first argument.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;

/// `removexattrat`. Later calls, and the x32 ones, seem not to exist.
const NEWEST_CALL: u32 = 466;

#[rustfmt::skip]
const REFUSED: &[c_long] = &[
    // Large parts of the kernel that ordinary programs can do without.
    libc::SYS_bpf, libc::SYS_perf_event_open, libc::SYS_userfaultfd, libc::SYS_fanotify_init,
    libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register,
    libc::SYS_modify_ldt, libc::SYS_uselib, libc::SYS_move_pages, libc::SYS_migrate_pages,
    // What namespaces do not divide.
    libc::SYS_add_key, libc::SYS_keyctl, libc::SYS_request_key, libc::SYS_syslog,
    libc::SYS_ustat, libc::SYS_sysfs, libc::SYS_quotactl, libc::SYS_quotactl_fd,
    // Ways out.
    libc::SYS_unshare, libc::SYS_setns, libc::SYS_open_by_handle_at,
    // These need a capability too, and are closed twice.
    libc::SYS_init_module, libc::SYS_finit_module, libc::SYS_delete_module, libc::SYS_kexec_load,
    libc::SYS_kexec_file_load, libc::SYS_reboot, libc::SYS_swapon, libc::SYS_swapoff,
    libc::SYS_acct, libc::SYS_iopl, libc::SYS_ioperm,
];

/// Others load rarely used code, and vsock would lead out of the network namespace.
const SOCKET_FAMILIES: [i32; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

/// A pool's own processes need `setns`. Its calls lack the capability for that.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "small constants")]
pub fn filter(is_pool: bool) -> Vec<sock_filter> {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let next_only_if = |test, value| step(BPF_JMP | test | BPF_K, value, 0, 1);
    let next_unless = |value| step(BPF_JMP | BPF_JEQ | BPF_K, value, 1, 0);
    let allow = step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0, 0);
    let fail = |errno: i32| step(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | errno as u32, 0, 0);

    let mut program = vec![load(ARCHITECTURE), next_unless(AUDIT_ARCH_X86_64), fail(libc::ENOSYS)];
    program.extend([load(NUMBER), next_only_if(BPF_JGT, NEWEST_CALL), fail(libc::ENOSYS)]);
    for call in REFUSED.iter().filter(|call| !is_pool || **call != libc::SYS_setns) {
        program.extend([next_only_if(BPF_JEQ, *call as u32), fail(libc::EPERM)]);
    }
    // `socketpair` makes its two sockets before it asks whether the family can pair them.
    program.push(step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_socketpair as u32, 2, 0));
    program.extend([next_unless(libc::SYS_socket as u32), allow, load(FIRST_ARGUMENT)]);
    for family in SOCKET_FAMILIES {
        program.extend([next_only_if(BPF_JEQ, family as u32), allow]);
    }
    program.push(fail(libc::EAFNOSUPPORT));
    program
}
