//! The command line of `pinnedctl`.

mod dump;
mod report;
mod text;

use anyhow::Result;
use clap::{Arg, ArgMatches, Command, value_parser};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

const EXIT_STATUS: &str = "\
Exit status:
  0  Done
  1  It failed
  2  The command line is wrong";

fn command() -> Command {
    let path = |name| Arg::new(name).value_parser(value_parser!(PathBuf));
    let dump = format!("A file from pinned_dump, of up to {}; - for standard input", dump::LARGEST);
    let output = "Where the page goes; - for standard output [default: DUMP with the extension .html]";
    let report = Command::new("report")
        .about("Draw a dump as one self-contained HTML page")
        .arg(path("DUMP").required(true).help(dump))
        .arg(path("FILE").short('o').long("output").help(output));
    Command::new("pinnedctl")
        .version(pinned::internal::VERSION)
        .about("Checks and measures a machine for pinned, and draws what a process holds")
        .after_help(EXIT_STATUS)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([report])
}

fn run(arguments: &ArgMatches) -> Result<()> {
    match arguments.subcommand() {
        Some(("report", given)) => {
            let path = |name| given.get_one::<PathBuf>(name).map(PathBuf::as_path);
            report::run(path("DUMP").expect("it is required"), path("FILE"))
        }
        _ => unreachable!("clap takes only the commands above"),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(&command().get_matches()) else { return ExitCode::SUCCESS };
    // A reader such as `head` has all that it wanted.
    if error.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "pinnedctl: {error:#}");
    ExitCode::FAILURE
}
