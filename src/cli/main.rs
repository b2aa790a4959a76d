//! The hearth command. Each subcommand is one file with its `Args` and a `run`.

mod convert;
mod doctor;
#[cfg(target_os = "linux")]
mod exec;
mod inspect;
mod machine;
mod plan;
mod profile;
mod quantize;
mod run;
mod sparsify;
mod synth;
mod terminal;
mod verdict;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use hearth_base::Result;

/// Runs language models fast, and prepares their files.
#[derive(Parser)]
#[command(name = "hearth", version)]
struct Cli {
    /// Show the library's log, not only its warnings
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    #[cfg(target_os = "linux")]
    Exec(exec::Args),
    #[cfg(target_os = "linux")]
    Library(exec::library::Args),
    Convert(convert::Args),
    Quantize(quantize::Args),
    Sparsify(sparsify::Args),
    Profile(profile::Args),
    Inspect(inspect::Args),
    Plan(plan::Args),
    Doctor(doctor::Args),
    Synth(synth::Args),
    /// Print a shell's completion script
    Completions {
        shell: clap_complete::Shell,
    },
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Run(args) => run::run(args),
        #[cfg(target_os = "linux")]
        Command::Exec(args) => exec::run(args),
        #[cfg(target_os = "linux")]
        Command::Library(args) => exec::library::run(args),
        Command::Convert(args) => convert::run(args),
        Command::Quantize(args) => quantize::run(args),
        Command::Sparsify(args) => sparsify::run(args),
        Command::Profile(args) => profile::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Synth(args) => synth::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hearth", &mut script);
            terminal::print(String::from_utf8_lossy(&script))
        }
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    terminal::start(cli.verbose);
    match cli.command {
        // The program that it starts must inherit the handling of signals as it was.
        #[cfg(target_os = "linux")]
        Command::Exec(_) => {}
        _ => {
            terminal::clean_up_on_interrupt();
            hearth_base::sys::process::survive_file_size_limit();
        }
    }
    match run(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::note(format_args!("hearth: {}", terminal::one_line(&error.to_string())));
            ExitCode::FAILURE
        }
    }
}

#[test]
fn the_arguments_are_consistent() {
    Cli::command().debug_assert();
}
