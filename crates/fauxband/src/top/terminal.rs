//! Keeps a view on the screen, and gives the terminal back as it was.

use super::rows::Sample;
use super::table::{Line, Tone};
use super::view::View;
use crate::fabric::Fabric;
use crate::problem::{Problem, Result};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{Color, Print, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use fauxband_protocol::Readings;
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags, poll};
use std::io::{self, Write, stdout};
use std::time::{Duration, Instant};

struct Screen;

/// Ends the process on a signal, or when the terminal hangs up. The main thread cannot: it may be
/// waiting for the daemon, and crossterm reads a terminal that has gone for ever.
fn watch_for_the_end(endings: SignalFd) {
    let output = stdout();
    let mut sources = [PollFd::new(&endings, PollFlags::IN), PollFd::new(&output, PollFlags::HUP)];
    _ = rustix::io::retry_on_intr(|| poll(&mut sources, None));
    let _no_more_frames = output.lock();
    drop(Screen);
    std::process::exit(0);
}

impl Screen {
    fn enter() -> io::Result<Self> {
        let (endings, screen, _not_yet) = (crate::signals::endings(&[])?, Self, stdout().lock());
        std::thread::Builder::new().spawn(|| watch_for_the_end(endings))?;
        terminal::enable_raw_mode()?;
        execute!(
            stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        Ok(screen)
    }

    fn draw(&self, view: &mut View, sample: &Sample) -> io::Result<()> {
        let (width, height) = terminal::size()?;
        let lines: Vec<Line> = view.screen(sample, width.into(), height.into());
        let mut frame = Vec::new();
        for (row, (tone, text)) in (0..).zip(lines) {
            let text = match tone {
                Tone::Plain => text.stylize(),
                Tone::Heading => format!("{text:0$}", width.into()).reverse(),
                Tone::Notice => text.with(Color::DarkYellow),
                Tone::Alarm => text.with(Color::DarkRed),
            };
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine), Print(text))?;
        }
        stdout().write_all(&frame).and_then(|()| stdout().flush())
    }

    /// Shows a sample until it is time for the next. Returns false to quit.
    fn show(&self, view: &mut View, sample: &Sample, time: Duration) -> io::Result<bool> {
        let end = Instant::now() + time;
        self.draw(view, sample)?;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            if !event::poll(left)? {
                continue;
            }
            if let Event::Key(key) = event::read()? {
                let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
                if if is_control { key.code == KeyCode::Char('c') } else { !view.press(key.code) } {
                    return Ok(false);
                }
            }
            self.draw(view, sample)?;
        }
        Ok(true)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = execute!(
            stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        _ = terminal::disable_raw_mode();
    }
}

pub fn watch(
    fabric: &mut Fabric,
    first: Readings,
    mut view: View,
    interval: Duration,
) -> Result<()> {
    let unusable = |error| Problem::new(format!("cannot use the terminal: {error}"), "try --once");
    let screen = Screen::enter().map_err(unusable)?;
    let (mut sample, mut before) = (Sample::between(&first, &first), first);
    while screen.show(&mut view, &sample, interval).map_err(unusable)? {
        let now = fabric.readings()?;
        (sample, before) = (Sample::between(&before, &now), now);
    }
    Ok(())
}
