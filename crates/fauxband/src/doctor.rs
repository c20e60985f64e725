//! `fauxband doctor`: tries what programs will need, and says what is wrong and how to mend it.

use crate::fabric::Fabric;
use crate::problem::{Problem, Result, printable};
use crate::{Place, Shape, environment};
use fauxband_engine::adapters;
use fauxband_protocol::MEMORY_VARIABLE;
use fauxband_shm::{extent_of, extent_of_mut, read_process};
use rustix::process::{PTracer, getppid, set_ptracer};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

const MARK: &[u8] = b"fauxband";

/// Where the loader is likely to look.
fn library_directories() -> Vec<PathBuf> {
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let usual = [&multiarch, "/usr/local/lib", "/usr/lib64", "/usr/lib"].map(PathBuf::from);
    let chosen = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    std::env::split_paths(&chosen).filter(|path| path.is_absolute()).chain(usual).collect()
}

fn libibverbs() -> Result<PathBuf> {
    let mut candidates =
        library_directories().into_iter().map(|directory| directory.join("libibverbs.so.1"));
    let missing =
        || Problem::new("libibverbs is not installed", "install it (Debian: libibverbs1)");
    candidates.find(|path| path.exists()).ok_or_else(missing)
}

/// libibverbs loads `libNAME-rdmavN.so` for each driver that its configuration names.
fn provider(name: &str) -> Result<PathBuf> {
    let library = libibverbs()?;
    let directory = library.parent().unwrap_or(Path::new("/"));
    let configuration = format!("etc/libibverbs.d/{}.driver", name.trim_start_matches("lib"));
    let is_configured = directory.ancestors().any(|prefix| prefix.join(&configuration).exists());
    let files = fs::read_dir(directory.join("libibverbs")).into_iter().flatten().flatten();
    let mut files = files
        .filter(|file| file.file_name().to_string_lossy().starts_with(&format!("{name}-rdmav")));
    let is_whole =
        |path: &PathBuf| is_configured && path.metadata().is_ok_and(|found| found.len() > 0);
    files.next().map(|file| file.path()).filter(is_whole).ok_or_else(|| {
        Problem::new(
            format!("{} has no {name} provider", library.display()),
            "install it (Debian: ibverbs-providers)",
        )
    })
}

fn provider_names() -> BTreeSet<&'static str> {
    adapters::models().map(|model| model.provider).collect()
}

pub fn has_providers() -> bool {
    provider_names().into_iter().all(|name| provider(name).is_ok())
}

fn own_probe(role: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args(["probe", role]);
    command
}

/// Starts a fabric, and has a preloaded process open its device.
fn try_fabric() -> Result<String> {
    let mut fabric = Fabric::private(&Shape::default())?;
    let node = fabric.prepare_node(&Place { on: None })?;
    let output = own_probe("open").envs(environment::variables(&fabric.directory, &node)).output();
    match output {
        Ok(output) if output.status.success() => Ok(format!(
            "starts in {}, and its device opens",
            fabric.directory.with_file_name("").display()
        )),
        failed => {
            let why = failed.map_or_else(
                |error| error.to_string(),
                |output| String::from_utf8_lossy(&output.stderr).trim().into(),
            );
            Err(Problem::new(
                format!("a preloaded process cannot open a device: {why}"),
                "check `ulimit -a`, and that /proc is mounted",
            ))
        }
    }
}

/// Has one child read another's memory, as programs under `run` do.
fn siblings_can_use_process_vm() -> io::Result<bool> {
    let mut target = own_probe("offer").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut place = String::new();
    target.stdout.take().map(|output| BufReader::new(output).read_line(&mut place)).transpose()?;
    let read = own_probe(place.trim()).stderr(Stdio::null()).status();
    target.wait()?;
    Ok(read?.success())
}

fn try_memory() -> Result<String> {
    let is_declined = std::env::var_os(MEMORY_VARIABLE).is_some_and(|way| way == "procfs");
    if !is_declined && siblings_can_use_process_vm().unwrap_or(false) {
        let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        let exception = if yama.trim() == "1" {
            " (in a fabric made by `up`, Yama leaves /proc/self/mem)"
        } else {
            ""
        };
        return Ok(format!("process_vm_readv and process_vm_writev, the fast way{exception}"));
    }
    let mut written = [0; MARK.len()];
    let through_file = File::options()
        .write(true)
        .open("/proc/self/mem")
        .and_then(|file| file.write_all_at(MARK, extent_of_mut(&mut written).address));
    let why = if is_declined {
        format!("{MEMORY_VARIABLE} turns off")
    } else {
        "seccomp or Yama denies".into()
    };
    through_file
        .map(|_| format!("/proc/self/mem, which is slower for memory that is not pinned: {why} process_vm_writev"))
        .map_err(|error| {
            let reason =
                format!("{why} process_vm_writev, and /proc/self/mem cannot be written ({error})");
            Problem::new(reason, "allow one of them")
        })
}

pub fn examine() -> ExitCode {
    let shown = |path: PathBuf| path.display().to_string();
    let mut findings = vec![("libibverbs", libibverbs().map(shown))];
    findings.extend(provider_names().into_iter().map(|name| (name, provider(name).map(shown))));
    findings.extend([("fabric", try_fabric()), ("memory", try_memory())]);
    // The other providers matter only to those who ask for their adapters.
    let usual = adapters::model(adapters::DEFAULT_MODEL).map(|model| model.provider);
    let is_needed = |subject| usual == Some(subject) || !provider_names().contains(subject);
    for (subject, finding) in &findings {
        let failed = if is_needed(subject) { "FAIL" } else { "note" };
        let (verdict, text) = finding
            .as_ref()
            .map_or_else(|problem| (failed, problem.to_string()), |text| ("ok", text.clone()));
        crate::print(&format!("{verdict:<4}  {subject:<10}  {}\n", printable(&text)));
    }
    if findings.iter().all(|(subject, finding)| finding.is_ok() || !is_needed(subject)) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// The doctor's child: `open` a device, `offer` memory, or read it at `PID:ADDRESS`.
pub fn probe(role: &OsStr) -> ExitCode {
    let outcome = match role.to_string_lossy().as_ref() {
        "open" => File::open("/dev/infiniband/uverbs0").map(drop),
        "offer" => {
            _ = getppid().map(|parent| set_ptracer(PTracer::ProcessID(parent)));
            crate::print(&format!("{}:{}\n", std::process::id(), extent_of(MARK).address));
            io::stdin().read_to_end(&mut Vec::new()).map(drop)
        }
        place => {
            let (pid, address) = place.split_once(':').unwrap_or_default();
            let mut seen = [0; MARK.len()];
            read_process(pid.parse().unwrap_or(0), address.parse().unwrap_or(0), &mut seen)
                .map(drop)
                .map_err(io::Error::from)
        }
    };
    outcome.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
