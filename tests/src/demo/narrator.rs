use std::{fmt::Display, time::Instant};

use anstream::println;
use anstyle::{AnsiColor, Style};

const BOLD: Style = Style::new().bold();
const TYPED: Style = AnsiColor::Cyan.on_default();
const TRUE: Style = AnsiColor::Green.on_default();
const FALSE: Style = AnsiColor::Red.on_default().bold();

pub struct Narrator {
    start: Instant,
    steps: usize,
    claims: usize,
}

impl Default for Narrator {
    fn default() -> Self {
        Self { start: Instant::now(), steps: 0, claims: 0 }
    }
}

impl Narrator {
    pub fn act(&mut self, title: &str) {
        self.steps = 0;
        println!("\n{BOLD}{title}\n{}{BOLD:#}", "=".repeat(title.len()));
    }

    pub fn step(&mut self, title: &str, story: &str) {
        self.steps += 1;
        println!("\n{BOLD}{}. {title}{BOLD:#}", self.steps);
        story.lines().for_each(|line| println!("   {}", line.trim()));
        println!();
    }

    /// A command as an operator would type it, and what it printed.
    pub fn show(&self, command: &str, output: &str) {
        println!("   {TYPED}$ {command}{TYPED:#}");
        output.lines().for_each(|line| println!("{}", format!("     {line}").trim_end()));
        println!();
    }

    /// Prints a claim with what was seen, or ends the demo if it does not hold.
    #[track_caller]
    pub fn claim(&mut self, holds: bool, claim: &str, seen: impl Display) {
        if !holds {
            println!("   {FALSE}FAILED{FALSE:#}  {claim}: {seen}");
            panic!("the demo expected this, and it is not so: {claim}");
        }
        self.claims += 1;
        println!("   {TRUE}ok{TRUE:#}  {claim}: {seen}");
    }

    pub fn finish(self) {
        let (claims, seconds) = (self.claims, self.start.elapsed().as_secs());
        println!(
            "\n{BOLD}All {claims} checks held, in {seconds} s.{BOLD:#} The lab is gone, with all that ran in it."
        );
    }
}
