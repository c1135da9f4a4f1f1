//! The process behind [`Traffic`].

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader, Write},
    net::{Shutdown, SocketAddr, TcpStream, UdpSocket},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, sleep},
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use socket2::{Domain, Socket, Type};

use super::{ONCE, READY, STREAM, Traffic, TrafficReport, ask::any_address};

static STOP: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq)]
enum Habit {
    Busy,
    Idle,
    Streamed,
    HalfClosed,
}

/// Runs until SIGTERM or the limit, then prints a [`TrafficReport`].
pub fn generate(traffic: &Traffic) -> Result<()> {
    let signals = SigSet::from(Signal::SIGTERM);
    signals.thread_block()?;
    thread::spawn(move || STOP.store(signals.wait().is_ok(), Ordering::Relaxed));

    let habits = [
        (Habit::Busy, traffic.busy),
        (Habit::Idle, traffic.idle),
        (Habit::Streamed, traffic.streamed),
        (Habit::HalfClosed, traffic.half_closed),
    ];
    let mut lasting = Vec::new();
    for habit in habits.into_iter().flat_map(|(habit, count)| std::iter::repeat_n(habit, count)) {
        let connection = Connection::open(traffic, traffic.silence, habit);
        lasting.push(connection.with_context(|| format!("{} does not answer", traffic.tcp))?);
    }
    let flow = traffic.udp.map(|to| open_flow(to, traffic)).transpose()?;
    eprintln!("{READY}");

    let run = &Run { end: traffic.limit.map(|limit| Instant::now() + limit), report: Mutex::default() };
    thread::scope(|scope| {
        for connection in lasting {
            scope.spawn(move || {
                let broken = run.keep(connection).is_err();
                let mut report = run.report();
                report.established += 1;
                report.broken += u32::from(broken);
            });
        }
        if let Some(flow) = &flow {
            scope.spawn(move || run.datagrams(flow));
        }
        let mut due = Instant::now();
        let Some(interval) = Duration::from_secs(1).checked_div(traffic.new_per_second) else { return };
        loop {
            scope.spawn(move || {
                let began = UNIX_EPOCH.elapsed().unwrap_or_default();
                let failure = Connection::open(traffic, traffic.deadline, Habit::Idle).err();
                let mut report = run.report();
                report.new += 1;
                if let Some(error) = failure {
                    eprintln!("a connection begun at Unix time {began:.3?} failed: {error:#}");
                    report.new_failed += 1;
                    report.failures.push((began, error.root_cause().to_string()));
                }
            });
            due += interval;
            sleep(due.saturating_duration_since(Instant::now()));
            if run.is_over() {
                break;
            }
        }
    });
    println!("{}", serde_json::to_string(&*run.report())?);
    Ok(())
}

struct Connection {
    stream: BufReader<TcpStream>,
    habit: Habit,
    first_answer: String,
}

impl Connection {
    fn open(traffic: &Traffic, deadline: Duration, habit: Habit) -> Result<Self> {
        let to = traffic.tcp;
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        socket.connect_timeout(&to.into(), deadline).with_context(|| {
            let port = socket.local_addr().ok().and_then(|own| own.as_socket()).map_or(0, |own| own.port());
            // A rejection that comes back within the call to connect is only noted, and looks like a loss.
            match socket.take_error() {
                Ok(Some(noted)) => format!("from port {port}, after ICMP said \"{noted}\""),
                _ => format!("from port {port}"),
            }
        })?;
        let mut stream = TcpStream::from(socket);
        stream.set_read_timeout(Some(traffic.silence))?;
        stream.write_all(if matches!(habit, Habit::Busy | Habit::Idle) { ONCE } else { STREAM })?;
        if habit == Habit::HalfClosed {
            stream.shutdown(Shutdown::Write)?;
        }
        let mut connection = Self { stream: BufReader::new(stream), habit, first_answer: String::new() };
        connection.first_answer = connection.read()?;
        Ok(connection)
    }

    fn read(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.stream.read_line(&mut line)? > 0, "closed by the server");
        Ok(line)
    }
}

fn open_flow(to: SocketAddr, traffic: &Traffic) -> Result<UdpSocket> {
    let socket = UdpSocket::bind((any_address(to), 0))?;
    socket.connect(to)?;
    socket.set_read_timeout(Some(traffic.silence))?;
    ask_backend(&socket).with_context(|| format!("{to} does not answer over UDP"))?;
    socket.set_read_timeout(Some(traffic.deadline.min(Traffic::LONGEST_UDP_WAIT)))?;
    Ok(socket)
}

fn ask_backend(socket: &UdpSocket) -> Result<Vec<u8>> {
    let mut buffer = [0; 256];
    socket.send(ONCE)?;
    let length = socket.recv(&mut buffer)?;
    Ok(buffer[..length].iter().copied().take_while(|&byte| byte != b' ').collect())
}

struct Run {
    end: Option<Instant>,
    report: Mutex<TrafficReport>,
}

impl Run {
    fn is_over(&self) -> bool {
        STOP.load(Ordering::Relaxed) || self.end.is_some_and(|end| Instant::now() >= end)
    }

    fn report(&self) -> MutexGuard<'_, TrafficReport> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep(&self, mut connection: Connection) -> Result<()> {
        loop {
            let last = self.is_over();
            if matches!(connection.habit, Habit::Busy | Habit::Idle) {
                sleep(Traffic::TICK);
                if connection.habit == Habit::Idle && !last {
                    continue;
                }
                connection.stream.get_mut().write_all(ONCE)?;
            }
            let start = Instant::now();
            ensure!(connection.read()? == connection.first_answer, "another backend answers");
            let mut report = self.report();
            report.longest_pause_seconds = report.longest_pause_seconds.max(start.elapsed().as_secs_f64());
            if last && connection.stream.buffer().is_empty() {
                return Ok(());
            }
        }
    }

    fn datagrams(&self, socket: &UdpSocket) {
        let mut backends = BTreeSet::new();
        loop {
            let last = self.is_over();
            let lost = ask_backend(socket).map(|backend| backends.insert(backend)).is_err();
            let mut report = self.report();
            report.udp_sent += 1;
            report.udp_lost += u32::from(lost);
            report.udp_backends = backends.len();
            drop(report);
            if last {
                return;
            }
            sleep(Traffic::TICK);
        }
    }
}
