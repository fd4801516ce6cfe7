//! The command line of `pinnedctl`.

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use pinned::internal::{Amount, Bytes};
use pinnedctl::{bench, doctor, dump, report, run};
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

const EXIT_STATUS: &str = "\
Exit status:
  0  Done
  1  It failed; for doctor, also: pinned cannot allocate here
  2  The command line is wrong
For run, see pinnedctl run --help.";

const RUN_EXIT_STATUS: &str = "\
Exit status: the command's own, or
  2    The command line is wrong
  125  A PINNED_* variable is invalid, or a library of the package is missing
  126  The command cannot be executed
  127  The command was not found";

/// The options of `run` that have a value, and the variables that they set.
const RUN_SETTINGS: [(&str, &str); 2] = [("limit", "PINNED_LIMIT"), ("threads", "PINNED_THREADS")];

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
        .about("Runs a program under pinned, checks and measures a machine, and draws what a process holds")
        .after_help(EXIT_STATUS)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([run_command(), doctor, bench, report])
}

fn run_command() -> Command {
    let [limit, threads] = RUN_SETTINGS.map(|(option, variable)| {
        let check = move |text: &str| match pinned::internal::validate_setting(variable, text) {
            Some(Err(error)) => Err(error.to_string()),
            _ => Ok(text.to_owned()),
        };
        Arg::new(option).long(option).value_parser(check)
    });
    let summary = Arg::new("summary").long("summary").action(ArgAction::SetTrue);
    let command = Arg::new("COMMAND").required(true).num_args(1..).trailing_var_arg(true);
    Command::new("run")
        .about("Run an unchanged CUDA program, with faster pinning and pageable copies")
        .after_help(RUN_EXIT_STATUS)
        .arg(summary.help("At exit, print what was taken over, what was left to the driver, and advice"))
        .arg(
            limit
                .value_name("SIZE")
                .help("The most to pin in each process, such as 8G or 40%; the driver pins the rest"),
        )
        .arg(
            threads
                .value_name("COUNT")
                .help("The threads that work on one call [default: 16 for a copy, up to 32 to pin]"),
        )
        .arg(command.value_parser(value_parser!(OsString)).help("The program and its arguments"))
}

/// Returns only after a failure.
fn run_program(given: &ArgMatches) -> (u8, anyhow::Error) {
    let value = |&(option, variable)| Some((variable, given.get_one::<String>(option)?.as_str()));
    let mut variables: Vec<_> = RUN_SETTINGS.iter().filter_map(value).collect();
    variables.extend(given.get_flag("summary").then_some(("PINNED_SUMMARY", "1")));
    let words: Vec<&OsString> = given.get_many("COMMAND").expect("it is required").collect();
    run::run(words[0], &words[1..], &variables)
}

fn read_size(text: &str) -> Result<usize, String> {
    match Amount::parse(text) {
        Some(Amount::Bytes(size @ bench::MIN_SIZE..)) => Ok(size),
        _ => Err(format!("give a size of {} or more, such as 64M or 2GiB", Bytes(bench::MIN_SIZE))),
    }
}

fn run_tool(arguments: &ArgMatches) -> Result<()> {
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
    let arguments = command().get_matches();
    let outcome = match arguments.subcommand() {
        Some(("run", given)) => Err(run_program(given)),
        _ => run_tool(&arguments).map_err(|error| (1, error)),
    };
    let Err((status, error)) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "pinnedctl: {error:#}");
    ExitCode::from(status)
}
