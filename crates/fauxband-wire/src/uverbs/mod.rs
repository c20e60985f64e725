//! The ABI of `/dev/infiniband/uverbsN` (`include/uapi/rdma` in Linux).

pub mod ethernet;
pub mod ioctl;
pub mod write;

pub const ABI_VERSION: u32 = 6;
pub const DEVICE_MAJOR: u32 = 231;
pub const FIRST_DEVICE_MINOR: u32 = 192;

#[cfg(test)]
mod tests {
    use crate::layout::check_against_headers;

    #[test]
    fn layouts_match_the_kernel_headers() {
        let headers = ["rdma/ib_user_ioctl_verbs.h", "rdma/rdma_user_ioctl_cmds.h"];
        check_against_headers(&headers, super::write::LAYOUTS).unwrap();
        check_against_headers(&headers, super::ioctl::LAYOUTS).unwrap();
    }
}
