//! Stub engines and load generators that cost far less than the proxy between them.
//! Everything stays on loopback, and each generator prints its figures as a line of JSON.

mod chaos;
mod client;
mod generation;
mod hold;
mod pace;
mod prose;
mod script;
mod send;
mod stub;
mod wire;

use clap::Parser;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Serves as an engine that does no work
    Stub(stub::Options),
    /// Sends like requests, and fails unless every reply is a whole success
    Send(send::Options),
    /// Opens streams, prints a line once each has a token, and holds them until stdin closes
    Hold(hold::Options),
    /// Sends mixed requests, abandons some, and tallies how each one ended
    Chaos(chaos::Options),
    /// Prints new English-like text as a JSON string
    Prose { tokens: usize },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Stub(options) => stub::serve(options).await?,
        Command::Send(options) => println!("{}", send::run(options).await?),
        Command::Hold(options) => hold::run(options).await?,
        Command::Chaos(options) => println!("{}", chaos::run(options).await?),
        Command::Prose { tokens } => {
            let mut text = String::new();
            prose::Prose::new().write(tokens, &mut text);
            println!("\"{text}\"");
        }
    }
    Ok(())
}
