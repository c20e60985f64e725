//! The calling process, as the kernel and the drivers see it.
//!
//! Some things only the process itself can find out. A command that needs one stops, the process
//! is asked, and the command is run again from its start with the answer at hand.

use crate::arena::{Arena, Mapping};
use crate::files::Files;
use crate::processes::Process;
use fauxband_engine::Engine;
use fauxband_kernel::{HeldFile, Signal};
use fauxband_protocol::{Answer, Effect, FileId, FileKind, Question};
use fauxband_transport::adapter::{self, Capability, Cause, Outcome, QueuePages, Refusal, Stop};
use fauxband_transport::context::Location;
use fauxband_wire::Errno;
use fauxband_wire::memory::{Extent, ProcessId, Unpinnable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::{AsRawFd, OwnedFd};
use std::rc::{Rc, Weak};

/// What one call has asked its process.
#[derive(Default)]
pub struct Inquiry {
    /// With the mapping that a question about queue memory is for.
    questions: Vec<(Question, Option<Rc<Mapping>>)>,
    answers: Vec<Answer>,
    /// The descriptors that came with the answers.
    pub lent: Vec<OwnedFd>,
    pub gate: crate::faults::Gate,
}

impl Inquiry {
    pub fn open_questions(&self) -> Vec<Question> {
        self.questions.iter().skip(self.answers.len()).map(|(question, _)| *question).collect()
    }

    /// Returns whether these were answers to the open questions.
    pub fn take_answers(
        &mut self,
        answers: Vec<Answer>,
        process: &mut Process,
        arena: &mut Arena,
    ) -> bool {
        let open = &self.questions[self.answers.len()..];
        if answers.is_empty() || answers.len() != open.len() {
            return false;
        }
        for ((_, mapping), answer) in open.iter().zip(&answers) {
            let Some(mapping) = mapping else { continue };
            if *answer != Answer::Shared
                && let Some(offset) = mapping.offset.take()
            {
                arena.release(Extent::new(offset, mapping.pages.length));
            }
            if !matches!(answer, Answer::Unpinnable(_))
                && overlapping(process, mapping.pages).is_none()
            {
                process.mappings.insert(mapping.pages.address, Rc::downgrade(mapping));
            }
        }
        self.answers.extend(answers);
        true
    }
}

fn overlapping(process: &Process, pages: Extent) -> Option<Rc<Mapping>> {
    let before_its_end = process.mappings.range(..pages.end()).rev();
    let last = before_its_end.map(|(_, mapping)| mapping).find_map(Weak::upgrade)?;
    last.pages.overlaps(pages).then_some(last)
}

pub struct Caller<'a> {
    pub id: ProcessId,
    pub process: &'a mut Process,
    pub inquiry: &'a mut Inquiry,
    pub engine: &'a Engine,
    pub arena: &'a mut Arena,
    pub files: &'a mut Files,
    pub dropped_capabilities: &'a [Capability],
    /// The program's ends of the files that the call has made.
    pub descriptors: Vec<OwnedFd>,
    pub observed: Vec<fauxband_kernel::Observed>,
}

fn unpinnable(memory: Extent, why: Unpinnable) -> Stop {
    Refusal::new(Errno::EFAULT, Cause::Unpinnable(memory, why)).into()
}

impl Caller<'_> {
    fn ask(&mut self, question: Question) -> Outcome<Answer> {
        let questions = &mut self.inquiry.questions;
        let Some(index) = questions.iter().position(|(asked, _)| *asked == question) else {
            questions.push((question, None));
            return Err(Stop::Again);
        };
        self.inquiry.answers.get(index).copied().ok_or(Stop::Again)
    }

    fn check_limit(&mut self, new: &[Extent]) -> Outcome<()> {
        let queues = self.process.mappings.values().filter_map(Weak::upgrade);
        self.inquiry.gate.check_pin(new, queues.map(|mapping| mapping.pages))
    }

    fn mapping_of(&mut self, queue: Extent) -> Outcome<Rc<Mapping>> {
        let pages = queue.pages(fauxband_shm::page_size());
        if queue.length == 0 || pages.end() == u64::MAX {
            return Err(unpinnable(queue, Unpinnable::Unmapped(queue.address)));
        }
        let is_for_these_pages = |mapping: &&Rc<Mapping>| mapping.pages == pages;
        let mut asked = self.inquiry.questions.iter().enumerate();
        let asked = asked.find_map(|(index, (_, mapping))| {
            Some((index, mapping.as_ref().filter(is_for_these_pages)?))
        });
        if let Some((index, mapping)) = asked {
            return match self.inquiry.answers.get(index) {
                None => Err(Stop::Again),
                Some(Answer::Unpinnable(why)) => Err(unpinnable(queue, *why)),
                Some(_) => Ok(mapping.clone()),
            };
        }
        let neighbour = overlapping(self.process, pages);
        if let Some(mapping) = neighbour.clone().filter(|mapping| mapping.pages.contains(pages)) {
            return Ok(mapping);
        }
        // Pages that another queue may be using must stay where they are.
        let mapping = self.arena.mapping(self.id, pages, neighbour.is_none());
        let question = match mapping.offset.get() {
            Some(offset) => Question::Share { queue, pages, offset },
            None => Question::Pin { memory: queue, writable: true },
        };
        self.inquiry.questions.push((question, Some(mapping)));
        Err(Stop::Again)
    }
}

impl adapter::Caller for Caller<'_> {
    fn process(&self) -> ProcessId {
        self.id
    }

    fn is_capable(&self, capability: Capability) -> bool {
        !self.dropped_capabilities.contains(&capability)
    }

    fn page_size(&self) -> u64 {
        fauxband_shm::page_size()
    }

    fn peek(&mut self, address: u64, into: &mut [u8]) -> bool {
        fauxband_kernel::Process::read(self, address, into)
    }

    fn pin(&mut self, memory: Extent, writable: bool) -> Outcome<()> {
        self.check_limit(&[memory])?;
        match self.ask(Question::Pin { memory, writable })? {
            Answer::Unpinnable(why) => Err(unpinnable(memory, why)),
            _ => Ok(()),
        }
    }

    fn pin_queues(&mut self, queues: &[Extent]) -> Outcome<Vec<QueuePages>> {
        let is_new = |queue: &Extent| overlapping(self.process, *queue).is_none();
        self.check_limit(&Vec::from_iter(queues.iter().copied().filter(is_new)))?;
        // All are looked at before any failure counts, so that their questions go out together.
        let mappings: Vec<Outcome<Rc<Mapping>>> =
            queues.iter().map(|&queue| self.mapping_of(queue)).collect();
        let pages = |(queue, mapping): (&Extent, Outcome<Rc<Mapping>>)| {
            let mapping = mapping?;
            let in_region =
                mapping.offset.get().map(|start| start + (queue.address - mapping.pages.address));
            let address = in_region.unwrap_or(queue.address);
            Ok(QueuePages {
                location: Location { address, owner: self.id, shared: in_region.is_some() },
                hold: mapping,
            })
        };
        queues.iter().zip(mappings).map(pages).collect()
    }
}

impl fauxband_kernel::Process for Caller<'_> {
    fn read(&mut self, address: u64, into: &mut [u8]) -> bool {
        is_user_address(address) && self.engine.read(self.id, address, into)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        let written = is_user_address(address) && self.engine.write(self.id, address, bytes);
        if written {
            self.effect(Effect::Wrote(Extent::new(address, bytes.len() as u64)));
        }
        written
    }

    fn file_of(&mut self, fd: i32) -> Outcome<Option<FileId>> {
        Ok(if let Answer::File(file) = self.ask(Question::FileOf(fd))? { file } else { None })
    }

    fn new_file(&mut self, kind: FileKind) -> Outcome<FileId> {
        let out_of_descriptors = |_| Refusal::new(Errno::ENFILE, Cause::OutOfDescriptors);
        let (file, descriptor) = self.files.create(self.id, kind).map_err(out_of_descriptors)?;
        self.descriptors.push(descriptor);
        Ok(file)
    }

    fn observe(&mut self, observed: fauxband_kernel::Observed) {
        self.observed.push(observed);
    }

    fn admit(&mut self, verb: &'static str, undoes: bool) -> Outcome<()> {
        self.inquiry.gate.admit(verb, undoes)
    }

    fn effect(&mut self, effect: Effect) {
        self.process.effects.push(effect);
    }

    fn hold_file(&mut self, fd: i32) -> Outcome<HeldFile> {
        use rustix::fs::{Mode, OFlags, fstat, open};
        let closed = || Refusal::new(Errno::EBADF, Cause::BadDescriptor { fd, expected: "open" });
        if fd < 0 {
            return Err(closed().into());
        }
        self.ask(Question::Lend(fd))?;
        let lent = self.inquiry.lent.pop().ok_or_else(closed)?;
        // Only the inode is kept: the open file would keep the program's locks, or a pipe's end.
        let path = format!("/proc/self/fd/{}", lent.as_raw_fd());
        let held = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let held = held.map_err(|_| Refusal::new(Errno::ENFILE, Cause::OutOfDescriptors))?;
        let status = fstat(&held).map_err(|_| closed())?;
        Ok(HeldFile { inode: (status.st_dev, status.st_ino), hold: Box::new(held) })
    }

    fn eventfd(&mut self, fd: i32) -> Outcome<Signal> {
        let wrong =
            |errno| Refusal::new(errno, Cause::BadDescriptor { fd, expected: "an eventfd" });
        if fd < 0 {
            return Err(wrong(Errno::EBADF).into());
        }
        self.ask(Question::Lend(fd))?;
        let is_eventfd = |lent: &OwnedFd| {
            let target = std::fs::read_link(format!("/proc/self/fd/{}", lent.as_raw_fd()));
            target.is_ok_and(|target| target.as_os_str() == "anon_inode:[eventfd]")
        };
        let lent = self.inquiry.lent.pop().filter(is_eventfd).ok_or(wrong(Errno::EINVAL))?;
        Ok(Rc::new(move || {
            // A write to one that is full would block.
            let mut query = [PollFd::new(&lent, PollFlags::OUT)];
            if poll(&mut query, Some(&Timespec::default())) == Ok(1) {
                _ = rustix::io::write(&lent, &1_u64.to_ne_bytes());
            }
        }))
    }
}

/// Higher ones are no offsets in `/proc/self/mem`, and no program has them.
fn is_user_address(address: u64) -> bool {
    address < 1 << 62
}
