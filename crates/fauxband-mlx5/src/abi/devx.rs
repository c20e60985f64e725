//! The methods of DEVX (`mlx5_user_ioctl_cmds.h`).

use fauxband_wire::uverbs::ioctl::DRIVER_NAMESPACE as FIRST;

const GLOBAL: u16 = FIRST;
const OBJECT: u16 = FIRST + 1;
const UMEM: u16 = FIRST + 2;
const ANSWERS: u16 = FIRST + 4;
const EVENT_CHANNEL: u16 = FIRST + 5;

fauxband_wire::ioctl_methods! { FIRST;
    general_command = (GLOBAL, FIRST) [CMD_IN, CMD_OUT]
    query_uar = (GLOBAL, FIRST + 1) [USER_IDX, DEV_IDX]
    query_eqn = (GLOBAL, FIRST + 2) [USER_VEC, DEV_EQN]
    subscribe = (GLOBAL, FIRST + 3) [FD_HANDLE, OBJ_HANDLE, TYPE_NUM_LIST, FD_NUM, COOKIE]
    create_object = (OBJECT, FIRST) [HANDLE, CMD_IN, CMD_OUT]
    destroy_object = (OBJECT, FIRST + 1) [HANDLE]
    modify_object = (OBJECT, FIRST + 2) [HANDLE, CMD_IN, CMD_OUT]
    query_object = (OBJECT, FIRST + 3) [HANDLE, CMD_IN, CMD_OUT]
    query_object_later = (OBJECT, FIRST + 4) [HANDLE, CMD_IN, FD, WR_ID, OUT_LEN]
    register_umem = (UMEM, FIRST) [HANDLE, ADDR, LEN, ACCESS, OUT_ID, PGSZ_BITMAP, DMABUF_FD]
    deregister_umem = (UMEM, FIRST + 1) [HANDLE]
    open_answers = (ANSWERS, FIRST) [HANDLE]
    open_event_channel = (EVENT_CHANNEL, FIRST) [HANDLE, FLAGS]
}
