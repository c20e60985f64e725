//! This process's mappings, from its `/proc/self/maps`.

use fauxband_wire::memory::Extent;
use rustix::fd::BorrowedFd;
use rustix::fs::makedev;
use rustix::io::{Errno, Result, pread};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::ProtFlags;

/// What the text says nothing of is taken to be the usual size.
const HUGE_PAGE: u64 = 2 << 20;
const PATH_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backing {
    Anonymous,
    File {
        device: u64,
        inode: u64,
    },
    /// Its ID may equal the inode of a memfd on the same device.
    SystemV {
        id: u64,
    },
    DmaBuf,
    /// The ring of an io_uring, or of `io_setup`.
    AsyncIo,
    /// The kernel's own, such as `[vvar]`.
    Special,
}

/// Linux's `struct vm_area_struct`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vma {
    pub extent: Extent,
    pub protection: ProtFlags,
    pub is_shared: bool,
    pub backing: Backing,
    /// Of its start, in its file.
    pub offset: u64,
    pub page_size: u64,
}

impl Vma {
    /// As much of it as lies in `range`.
    pub fn clipped(self, range: Extent) -> Self {
        let extent = self.extent.intersection(range);
        Self { extent, offset: self.offset + (extent.address - self.extent.address), ..self }
    }

    pub fn offsets(self) -> Extent {
        Extent::new(self.offset, self.extent.length)
    }

    pub(crate) fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut next = || str::from_utf8(fields.next()?).ok();
        let (range, permissions, offset, device, inode) =
            (next()?, next()?, next()?, next()?, next()?);
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), (major, minor)) = (range.split_once('-')?, device.split_once(':')?);
        let name = fields.next().unwrap_or_default().trim_ascii_start();
        let letters = [('r', ProtFlags::READ), ('w', ProtFlags::WRITE), ('x', ProtFlags::EXEC)];
        let granted = letters.into_iter().filter(|(letter, _)| permissions.contains(*letter));
        let device = makedev(hex(major)? as u32, hex(minor)? as u32);
        Some(Self {
            extent: Extent::between(hex(start)?, hex(end)?),
            protection: granted.map(|(_, flag)| flag).collect(),
            is_shared: permissions.contains('s'),
            backing: backing(name, device, inode.parse().ok()?),
            offset: hex(offset)?,
            page_size: if name.starts_with(b"/anon_hugepage") {
                HUGE_PAGE
            } else {
                crate::page_size()
            },
        })
    }
}

fn backing(name: &[u8], device: u64, inode: u64) -> Backing {
    let is_plain = || [&b"[heap]"[..], b"[stack]", b"[anon:"].iter().any(|it| name.starts_with(it));
    match device {
        0 if name.is_empty() || is_plain() => Backing::Anonymous,
        0 => Backing::Special,
        _ if name.starts_with(b"/dmabuf:") => Backing::DmaBuf,
        _ if name.starts_with(b"/[aio]") || name == b"anon_inode:[io_uring]" => Backing::AsyncIo,
        _ if name.starts_with(b"/SYSV") => Backing::SystemV { id: inode },
        _ => Backing::File { device, inode },
    }
}

/// `struct procmap_query`, of Linux 6.11.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    query_addr: u64,
    vma_start: u64,
    vma_end: u64,
    vma_flags: u64,
    vma_page_size: u64,
    vma_offset: u64,
    inode: u64,
    dev_major: u32,
    dev_minor: u32,
    vma_name_size: u32,
    build_id_size: u32,
    vma_name_addr: u64,
    build_id_addr: u64,
}

const PROCMAP_QUERY: Opcode = opcode::read_write::<Query>(b'f', 17);
const VMA_PROTECTION: u64 = 0x07;
const VMA_SHARED: u64 = 0x08;
const COVERING_OR_NEXT_VMA: u64 = 0x10;

/// One open `/proc/self/maps`.
#[derive(Clone, Copy)]
pub struct Maps<'a> {
    pub file: BorrowedFd<'a>,
    /// Otherwise each search reads the text from its start.
    pub has_query: bool,
}

impl Maps<'_> {
    pub fn has_query(file: BorrowedFd<'_>) -> bool {
        Maps { file, has_query: true }.overlapping(Extent::new(0, 1)).is_ok()
    }

    /// In order, and each of them whole.
    pub fn overlapping(self, range: Extent) -> Result<Vec<Vma>> {
        if self.has_query { self.query(range) } else { self.read(range) }
    }

    fn query(self, mut range: Extent) -> Result<Vec<Vma>> {
        let (mut found, mut name) = (Vec::new(), vec![0; PATH_MAX]);
        while range.length > 0 {
            let mut query = Query {
                size: size_of::<Query>() as u64,
                query_flags: COVERING_OR_NEXT_VMA,
                query_addr: range.address,
                vma_name_size: PATH_MAX as u32,
                vma_name_addr: crate::extent_of_mut(&mut name).address,
                ..Query::default()
            };
            // SAFETY: the kernel writes the struct, and no more of `name` than it is told of.
            match unsafe { ioctl(self.file, Updater::<PROCMAP_QUERY, _>::new(&mut query)) } {
                Ok(()) if query.vma_start < range.end() => {}
                Ok(()) | Err(Errno::NOENT) => break,
                Err(error) => return Err(error),
            }
            let name = &name[..query.vma_name_size.saturating_sub(1) as usize];
            found.push(Vma {
                extent: Extent::between(query.vma_start, query.vma_end),
                protection: ProtFlags::from_bits_retain((query.vma_flags & VMA_PROTECTION) as u32),
                is_shared: query.vma_flags & VMA_SHARED != 0,
                backing: backing(name, makedev(query.dev_major, query.dev_minor), query.inode),
                offset: query.vma_offset,
                page_size: query.vma_page_size,
            });
            range = Extent::between(query.vma_end, range.end());
        }
        Ok(found)
    }

    fn read(self, range: Extent) -> Result<Vec<Vma>> {
        let (mut found, mut position) = (Vec::new(), 0);
        let (mut text, mut chunk) = (Vec::new(), vec![0; PATH_MAX]);
        loop {
            let length = pread(self.file, &mut chunk, position)?;
            position += length as u64;
            text.extend_from_slice(&chunk[..length]);
            let whole = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            let mut is_past = length == 0;
            for vma in text[..whole].split(|&byte| byte == b'\n').filter_map(Vma::parse) {
                is_past |= vma.extent.end() >= range.end();
                found.extend(vma.extent.overlaps(range).then_some(vma));
            }
            if is_past {
                return Ok(found);
            }
            text.drain(..whole);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::fd::AsFd;

    #[test]
    fn a_line_gives_its_kind_of_backing() {
        let file = Backing::File { device: makedev(0xfe, 1), inode: 12 };
        let cases: [(&[u8], Backing); 8] = [
            (b"00:00 0 ", Backing::Anonymous),
            (b"00:00 0       [anon:a b]", Backing::Anonymous),
            (b"00:00 0       [vvar]", Backing::Special),
            (b"fe:01 12      /a \xff (deleted)", file),
            (b"fe:01 12      /b/SYSV", file),
            (b"00:01 0       /SYSV00000000 (deleted)", Backing::SystemV { id: 0 }),
            (b"00:12 9       /[aio] (deleted)", Backing::AsyncIo),
            (b"00:0b 7       /dmabuf:", Backing::DmaBuf),
        ];
        for (rest, expected) in cases {
            let vma = Vma::parse(&[b"1000-4000 r-xs 0000a000 ", rest].concat()).unwrap();
            assert_eq!(vma.backing, expected);
            assert_eq!((vma.protection, vma.is_shared), (ProtFlags::READ | ProtFlags::EXEC, true));
            assert_eq!(
                vma.clipped(Extent::new(0x3000, 0x9000)).offsets(),
                Extent::new(0xc000, 0x1000)
            );
        }
    }

    #[test]
    #[cfg_attr(miri, ignore)]
    fn each_way_that_the_kernel_has_finds_the_mapping_of_a_file() {
        let pages = crate::PageFile::create(2 * crate::PageFile::WINDOW).unwrap();
        let byte = Extent::new(pages.bytes(crate::PageFile::WINDOW + 5, 1).unwrap().address(), 1);
        let status = rustix::fs::fstat(&pages).unwrap();
        let file = std::fs::File::open("/proc/self/maps").unwrap();
        for has_query in [false, Maps::has_query(file.as_fd())] {
            let expected = Vma {
                extent: Extent::new(byte.address - 5, crate::PageFile::WINDOW),
                protection: ProtFlags::READ | ProtFlags::WRITE,
                is_shared: true,
                backing: Backing::File { device: status.st_dev, inode: status.st_ino },
                offset: crate::PageFile::WINDOW,
                page_size: crate::page_size(),
            };
            let maps = Maps { file: file.as_fd(), has_query };
            assert_eq!(maps.overlapping(byte), Ok(vec![expected]));
            assert_eq!(maps.overlapping(Extent::new(0, 1)), Ok(vec![]));
        }
    }
}
