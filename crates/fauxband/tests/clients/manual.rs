//! The manual page under man, and the completions under bash.

use crate::harness::report::assert_has;
use crate::harness::{Sandbox, installed};

/// The commands that `--help` lists.
fn commands(sandbox: &Sandbox) -> Vec<String> {
    let help = sandbox.fauxband("--help").succeed().stdout;
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = rows.map_while(|row| row.split_whitespace().next()).filter(|name| *name != "help");
    names.map(String::from).collect()
}

#[test]
fn page_has_every_command_and_no_warning() {
    installed("groff", "groff-base");
    let sandbox = Sandbox::new();
    let page = sandbox.shell("fauxband man >page; groff -man -ww -Tutf8 -P-cbou page").succeed();
    assert_eq!(page.stderr, "");
    assert!(commands(&sandbox).len() > 10);
    for command in commands(&sandbox) {
        assert!(page.stdout.contains(&format!("\n   fauxband {command}")), "{page}");
    }
    for part in ["--topology <FILE>", "FAUXBAND_DIR", "EXIT STATUS"] {
        assert_has(&page.stdout, part);
    }
}

#[test]
fn bash_completes_commands_options_and_values() {
    let sandbox = Sandbox::new();
    let complete = |words: &str| {
        let script = r#"eval "$(fauxband completions bash)"
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _fauxband fauxband "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo -n "${COMPREPLY[*]}""#;
        let bash = sandbox.command("bash").args(["-c", script, "bash", "fauxband"]);
        bash.words(words).succeed().stdout
    };
    assert_eq!(complete("run --top"), "--topology");
    assert_eq!(complete("up --link r"), "roce");
    assert_eq!(complete("d"), "down doctor", "the daemon's own command is not for users");
    for shell in ["zsh", "fish"] {
        assert_has(&sandbox.fauxband("completions").arg(shell).succeed().stdout, "topology");
    }
}
