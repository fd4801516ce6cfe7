//! The command line of `pinnedctl`.

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use pinned::internal::{Amount, Bytes};
use pinnedctl::{bench, doctor, dump, report};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

const EXIT_STATUS: &str = "\
Exit status:
  0  Done
  1  It failed; for doctor, also: pinned cannot allocate here
  2  The command line is wrong";

fn command() -> Command {
    let path = |name| Arg::new(name).value_parser(value_parser!(PathBuf));
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print JSON");
    let gpu = Arg::new("gpu").long("gpu").value_name("ORDINAL").value_parser(value_parser!(u16));
    let doctor = Command::new("doctor")
        .about("Try what this machine can do, and say what to change")
        .args([json.clone(), gpu.clone().help("The GPU to try the backings on [default: 0]")]);
    let size =
        format!("The memory of each measurement, such as 2G [default: {}, or what fits]", Bytes(bench::DEFAULT_SIZE));
    let bench = Command::new("bench")
        .about("Measure pinning, the pools and copies, in some seconds")
        .args([json, gpu.help("The GPU to measure [default: 0]")])
        .arg(Arg::new("size").long("size").value_name("SIZE").value_parser(read_size).help(size));
    let dump = format!("A file from pinned_dump, of up to {}; - for standard input", dump::MAX_SIZE);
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
        .subcommands([doctor, bench, report])
}

fn read_size(text: &str) -> Result<usize, String> {
    match Amount::parse(text) {
        Some(Amount::Bytes(size @ bench::MIN_SIZE..)) => Ok(size),
        _ => Err(format!("give a size of {} or more, such as 64M or 2GiB", Bytes(bench::MIN_SIZE))),
    }
}

fn run(arguments: &ArgMatches) -> Result<()> {
    let gpu = |given: &ArgMatches| given.get_one::<u16>("gpu").map(|&ordinal| usize::from(ordinal));
    match arguments.subcommand() {
        // SAFETY: no other thread has been started.
        Some(("doctor", given)) => unsafe { doctor::run(gpu(given), given.get_flag("json")) },
        Some(("bench", given)) => bench::run(gpu(given), given.get_one("size").copied(), given.get_flag("json")),
        Some(("report", given)) => {
            let path = |name| given.get_one::<PathBuf>(name).map(PathBuf::as_path);
            report::run(path("DUMP").expect("it is required"), path("FILE"))
        }
        _ => unreachable!("clap takes only the commands above"),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(&command().get_matches()) else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "pinnedctl: {error:#}");
    ExitCode::FAILURE
}
