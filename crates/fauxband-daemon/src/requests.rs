//! Answers clients' requests.

use crate::Daemon;
use crate::caller::Inquiry;
use crate::calls::PendingCall;
use crate::connection::ConnectionId;
use fauxband_protocol::{Reply, Request, Severity};
use fauxband_transport::adapter::Cause;
use fauxband_wire::Errno;
use fauxband_wire::memory::ProcessId;
use rustix::fd::OwnedFd;

impl Daemon {
    pub(crate) fn answer(
        &mut self,
        id: ConnectionId,
        request: Request,
        descriptor: Option<OwnedFd>,
    ) {
        let plain = |reply| Ok((reply, Vec::new()));
        let answer = match (request, self.connections[id].process) {
            (Request::Status, _) => plain(Reply::Status(self.status())),
            (Request::PrepareNode(name), _) => plain(self.prepare_node(name.as_deref())),
            (Request::Follow(least), _) => {
                self.connections[id].follows = Some(least);
                plain(Reply::Done)
            }
            (Request::Synchronize, _) => {
                self.take_notices();
                self.confess_missed_lines(id);
                plain(Reply::Done)
            }
            (Request::Attach { pid, node }, _) => self.attach(id, pid, &node, descriptor),
            (Request::OpenedNothing { node, libraries }, _) => {
                self.check_providers(self.connections[id].pid, &node, &libraries);
                plain(Reply::Done)
            }
            (Request::MemoryFile(process), _) => self.lend_memory_file(process),
            (Request::Open(number), Some(process)) => self.open_device(process, number),
            (request, process) => {
                if process
                    .and_then(|process| self.continue_call(process, request, descriptor))
                    .is_none()
                {
                    self.disconnect(id);
                }
                return;
            }
        };
        let (reply, descriptors) = answer.unwrap_or_else(|(errno, reason)| {
            self.record(reason, Severity::Failure);
            (Reply::Refused(errno), Vec::new())
        });
        self.reply(id, &reply, descriptors);
    }

    /// `None` if the process has broken the protocol.
    fn continue_call(
        &mut self,
        id: ProcessId,
        request: Request,
        descriptor: Option<OwnedFd>,
    ) -> Option<()> {
        let process = self.processes.get_mut(&id)?;
        match request {
            Request::Call(file, call) => {
                process.call = None;
                self.run_call(
                    id,
                    PendingCall { file, call, descriptor, inquiry: Inquiry::default() },
                );
            }
            Request::Answers(answers) => self.take_answers(id, answers)?,
            Request::Unshared => {
                process.unsharing.drain(..).for_each(|block| self.arena.release(block))
            }
            _ => return None,
        }
        Some(())
    }

    fn lend_memory_file(
        &self,
        process: ProcessId,
    ) -> Result<(Reply, Vec<OwnedFd>), (Errno, String)> {
        let file = self.memory_files.all().get(&process).and_then(|file| file.try_clone().ok());
        let name = self.name_of(process);
        let missing = || {
            (
                Errno::ENOENT,
                format!("the memory of {name} cannot be reached; see `fauxband doctor`"),
            )
        };
        Ok((Reply::Descriptor, vec![file.ok_or_else(missing)?]))
    }

    fn open_device(
        &mut self,
        id: ProcessId,
        number: u8,
    ) -> Result<(Reply, Vec<OwnedFd>), (Errno, String)> {
        let name = self.name_of(id);
        let refused = |errno, why: String| {
            (errno, format!("{name}: opening uverbs{number} was refused with {errno}: {why}"))
        };
        let host = &self.settings.topology.hosts[self.processes[&id].host];
        let adapter = host.adapters.get(usize::from(number));
        let &adapter =
            adapter.ok_or_else(|| refused(Errno::ENOENT, "there is no such device".into()))?;
        let (file, descriptor) = self
            .files
            .create(id)
            .map_err(|_| refused(Errno::ENFILE, Cause::OutOfDescriptors.to_string()))?;
        self.kernel.open(file, adapter);
        Ok((Reply::Descriptor, vec![descriptor]))
    }
}
