//! Output, failures and the exit status.

use std::fmt::Display;
use std::io::{self, Write};

use skinnygemm::ErrorKind;

pub enum Failure {
    /// Bad arguments or input.
    Input(String),
    /// A result was wrong, or a run failed.
    Run(String),
    /// The reader of the output has gone, as `head` does.
    Unread,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn input(cause: impl Display) -> Self {
        Failure::Input(cause.to_string())
    }

    /// For work that is worth finishing with no reader.
    pub fn unless_unread(self) -> Outcome {
        if let Failure::Unread = self { Ok(()) } else { Err(self) }
    }
}

impl From<skinnygemm::Error> for Failure {
    fn from(error: skinnygemm::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::InvalidType | ErrorKind::Declined => Failure::input(error),
            _ => Failure::Run(error.to_string()),
        }
    }
}

impl From<skinnygemm_checkpoint::Error> for Failure {
    fn from(error: skinnygemm_checkpoint::Error) -> Self {
        skinnygemm::Error::new(error.kind(), error.to_string()).into()
    }
}

pub fn print(line: impl Display) -> Outcome {
    writeln!(io::stdout(), "{line}").map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Failure::Unread,
        _ => Failure::Run(format!("cannot write the output: {cause}")),
    })
}

/// Tells the user something beside the output. There is nowhere to report a failure to.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// "1 layer" or "2 layers".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Text from a file, made unable to steer a terminal.
pub fn inert(text: &str) -> String {
    text.escape_debug().to_string()
}

pub fn exit_code(outcome: Outcome) -> u8 {
    let (status, message) = match outcome {
        Ok(()) | Err(Failure::Unread) => return 0,
        Err(Failure::Run(message)) => (1, message),
        Err(Failure::Input(message)) => (2, message),
    };
    note(format_args!("error: {}", message.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")));
    status
}
