//! Drives the machine against a model node. `SIM_SEED=N` replays one schedule, and prints its effects.

mod driver;
mod node;
mod schedule;

use std::{collections::BTreeSet, time::Duration};

use proxyshift_handover::{Failure, Options, Outcome, Request};
use proxyshift_model::{Mode, Phase, Step};

use crate::{
    driver::{End, World},
    node::{Happening, LAST_WORDS, Temper},
    schedule::{Api, Interruption, Schedule, Switch, sequels},
};

const SCHEDULES: u64 = 10_000;

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.to_owned()) }
}

/// Gives how the request ended, once no process is killed any more.
fn simulate(world: &mut World) -> Result<Result<Outcome, Failure>, String> {
    let (asked, options) = (world.schedule.request(), world.schedule.options());
    let (mut request, mut earlier, mut sequels) = (asked, None, world.schedule.sequels.clone().into_iter());
    let result = loop {
        if let End::Finished(result) = world.run(request, Options { earlier, ..options.clone() })? {
            break *result;
        }
        world.guard(Duration::from_millis(1500))?;
        (request, earlier) = match sequels.next().flatten() {
            Some(other) => (other, world.attempt.take().and(None)),
            None => (request, world.attempt.filter(|_| request == asked)),
        };
    };
    require(!world.node.holds_packets, "packets are held after the end")?;
    result.as_ref().map_or(Ok(()), |outcome| tells_the_truth(world, outcome))?;
    let has_succeeded = result.as_ref().is_ok_and(|outcome| outcome.phase == Phase::Succeeded);
    require(
        has_succeeded || !world.schedule.is_healthy(),
        "nothing was wrong with the node, and it has not moved",
    )?;

    let could_be_current = world.schedule.api == Api::Answers && !world.schedule.is_standby_broken;
    require(
        !could_be_current || world.node.longest_stale < Duration::from_secs(1),
        "the standby has missed a change",
    )?;

    // No restart that was asked for may still come, with nothing in front of it.
    world.guard(Duration::from_secs(20))?;
    let is_healthy = world.node.is_synced() && world.node.temper() == Some(Temper::Healthy);
    let proxy = world.node.observe();
    let is_wanted = world.node.unfinished().zip(proxy.proxy()).is_some_and(|(journal, proxy)| {
        journal.is_goal(proxy) && !(journal.is_restart() && journal.is_turning_back())
    });
    // The guard cannot tell what a damaged journal wanted.
    let is_wanted = is_wanted && !world.node.disk.is_journal_damaged;
    require(!(is_healthy && is_wanted && world.node.standby.is_some()), "a healthy kube-proxy stays hidden")?;
    recover(world)?;
    require(world.node.went_dark.is_none(), &format!("nothing served at {:?}", world.node.went_dark))?;
    Ok(result)
}

fn tells_the_truth(
    World { node, .. }: &World,
    Outcome { phase, message, report }: &Outcome,
) -> Result<(), String> {
    require(phase.is_final(), "the phase is not final")?;
    let Some(report) =
        report.as_ref().filter(|report| report.steps.iter().any(|timing| timing.step > Step::Prepare))
    else {
        return Ok(());
    };
    if *phase == Phase::Failed {
        let says_standby = message.contains("standby goes on serving");
        return require(
            node.is_exposed || says_standby == node.standby.is_some(),
            "it is wrong about the standby",
        );
    }
    require(node.standby.is_none() && node.unfinished().is_none(), "it has left its standby or its journal")?;
    let is_back = message.contains("as before");
    let mode = if is_back { report.from } else { report.to };
    // One may die at any moment, also just after the last look.
    let may_be_gone = node.tempers.get(&mode) == Some(&Temper::DiesLater) && node.proxy.is_none();
    require(
        may_be_gone || (node.mode() == Some(mode) && node.is_synced()),
        "kube-proxy has not synced in that mode",
    )?;
    let has_baseline = report.traffic.as_ref().is_some_and(|traffic| traffic.before.answered > 0);
    let was_watched = has_baseline
        && report.steps.iter().any(|timing| timing.step == Step::Watch)
        && !report.cautions.iter().any(|caution| caution.contains("cut the watch short"));
    let is_bad = matches!(node.temper(), Some(Temper::Misroutes | Temper::FailsProbes))
        || (was_watched && node.temper() == Some(Temper::FailsClients));
    let was_new = report.steps.iter().any(|timing| timing.step == Step::Compare)
        && node.temper() != node.earlier_temper
        && report.probes_before.iter().all(|probe| probe.status == proxyshift_model::ProbeStatus::Pass);
    require(
        !is_bad || !was_new || is_back || report.probes_before.is_empty(),
        "it has accepted a kube-proxy that routes wrongly",
    )?;
    let has_died_early =
        message.contains("ended before its first sync") && message.contains("mode ended: kube-proxy started");
    require(!has_died_early || message.contains(LAST_WORDS), "it has lost kube-proxy's last words")
}

/// With every fault mended, and kube-proxy restarted by hand where it must be, an abort ends any handover.
fn recover(world: &mut World) -> Result<(), String> {
    let Some(from) = world.node.unfinished().map(|journal| journal.from) else {
        return require(world.node.standby.is_none(), "a standby is left with no journal");
    };
    let Schedule { from: old, to, switch, .. } = world.schedule;
    world.schedule =
        Schedule::plain(old, to, if switch == Switch::Operator { switch } else { Switch::Command });
    world.node.disk.is_full = false;
    world.node.tempers.clear();
    if old == to && switch == Switch::Operator {
        // Only this shows which process is to go.
        world.run(Request::Abort { interrupted: None }, world.schedule.options())?;
    }
    let is_unwell = world.node.proxy.as_ref().is_some_and(|proxy| proxy.temper != Temper::Healthy)
        || (world.node.disk.is_journal_damaged && !world.node.is_synced());
    if switch == Switch::Operator || is_unwell {
        world.node.is_excused |= world.node.standby.is_none();
        world.node.schedule(Duration::ZERO, Happening::Restart(from));
        world.node.pass(Duration::from_secs(10));
    }
    let end = world.run(Request::Abort { interrupted: None }, world.schedule.options())?;
    require(
        matches!(end, End::Finished(result) if result.as_ref().as_ref().is_ok_and(|outcome| outcome.phase == Phase::Succeeded)),
        "the last abort has failed",
    )?;
    require(
        world.node.standby.is_none() && world.node.is_synced(),
        "the last abort has left the node unsettled",
    )
}

#[track_caller]
fn assert_holds(schedule: &Schedule, name: &str) -> Result<Outcome, Failure> {
    simulate(&mut World::new(schedule.clone(), false)).unwrap_or_else(|broken| {
        let mut world = World::new(schedule.clone(), true);
        let _ = simulate(&mut world);
        let log = world.log.unwrap_or_default();
        let telling = log.iter().filter(|line| !line.contains("Observe {") && !line.contains("Wait("));
        panic!(
            "{}\n{schedule:?}\n{name}: {broken}",
            Vec::from_iter(telling.map(|line| &line[..line.floor_char_boundary(220)])).join("\n")
        )
    })
}

#[test]
fn every_invariant_holds_under_random_schedules() {
    if let Ok(seed) = std::env::var("SIM_SEED") {
        let schedule = Schedule::random(seed.trim().parse().expect("SIM_SEED is a number"));
        return println!("{schedule:?}\n{:#?}", assert_holds(&schedule, &seed));
    }
    let count = if std::env::var_os("LAB_LONG").is_some() { 20 * SCHEDULES } else { SCHEDULES };
    let phase = |seed| {
        assert_holds(&Schedule::random(seed), &format!("SIM_SEED={seed}")).ok().map(|outcome| outcome.phase)
    };
    let seen = BTreeSet::from_iter((0..count).map(phase));
    assert_eq!(seen, [None, Some(Phase::Succeeded), Some(Phase::Failed), Some(Phase::RolledBack)].into());
}

#[test]
fn a_kill_an_abort_or_a_reboot_before_any_effect_is_survived() {
    for (from, to) in [
        (Mode::Ipvs, Mode::Nftables),
        (Mode::Nftables, Mode::Iptables),
        (Mode::Iptables, Mode::Ipvs),
        (Mode::Ipvs, Mode::Ipvs),
    ] {
        for (switch, temper) in [
            (Switch::Command, Temper::Healthy),
            (Switch::Command, Temper::FailsProbes),
            (Switch::Operator, Temper::Healthy),
        ] {
            let plain = Schedule { tempers: [(to, temper)].into(), ..Schedule::plain(from, to, switch) };
            let mut world = World::new(plain.clone(), false);
            simulate(&mut world).unwrap().unwrap();
            for at in 1..=world.effects {
                for interruption in
                    [Interruption::KillWithin, Interruption::Kill, Interruption::Abort, Interruption::Reboot]
                {
                    for sequel in sequels(from, to) {
                        let schedule = Schedule {
                            interruptions: vec![(at, interruption)],
                            sequels: vec![sequel],
                            ..plain.clone()
                        };
                        let _ = assert_holds(&schedule, "the sweep");
                    }
                }
            }
        }
    }
}

#[test]
fn a_service_that_is_deleted_while_the_api_is_slow_does_not_strand_an_armed_node() {
    let changes = vec![(Duration::from_millis(2200), Happening::Delete(node::LASTING.end))];
    let schedule = Schedule {
        api: Api::Slow,
        changes,
        ..Schedule::plain(Mode::Iptables, Mode::Nftables, Switch::Operator)
    };
    let parity = assert_holds(&schedule, "one deletion").unwrap().report.unwrap().parity.unwrap();
    assert_eq!((parity.unconfirmed, parity.wrong), (1, 0));
}

#[test]
fn with_no_standby_the_way_back_leaves_a_working_kube_proxy_alone() {
    let plain = Schedule {
        tempers: [(Mode::Nftables, Temper::FailsProbes)].into(),
        ..Schedule::plain(Mode::Iptables, Mode::Nftables, Switch::Command)
    };
    // It breaks while the first one serves, so that only the second cannot be written.
    let schedule = Schedule { interruptions: vec![(40, Interruption::BreakStandby)], ..plain };
    let outcome = assert_holds(&schedule, "no second standby").unwrap();
    assert!(outcome.phase == Phase::Failed && outcome.message.contains("No standby serves"), "{outcome:?}");
}

#[test]
fn a_fault_that_only_real_clients_meet_turns_a_move_or_a_restart_back() {
    for from in [Mode::Iptables, Mode::Nftables] {
        let schedule = Schedule {
            tempers: [(Mode::Nftables, Temper::FailsClients)].into(),
            ..Schedule::plain(from, Mode::Nftables, Switch::Command)
        };
        let outcome = assert_holds(&schedule, "unanswered").unwrap();
        assert!(
            outcome.phase == Phase::RolledBack && outcome.message.contains("real traffic"),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_kube_proxy_that_dies_is_quoted() {
    let plain = Schedule::plain(Mode::Ipvs, Mode::Nftables, Switch::Command);
    let at_once = Schedule { tempers: [(Mode::Nftables, Temper::Dies)].into(), ..plain.clone() };
    let with_its_command = Schedule { switch: Switch::FailsLate, ..at_once.clone() };
    let changes = vec![(Duration::from_secs(15), Happening::Die(node::FIRST_PID + 1))];
    let in_the_soak = Schedule { changes, soak: Duration::from_secs(20), ..plain };
    for (schedule, phase, cause) in [
        (at_once, Phase::RolledBack, "ended before its first sync"),
        (with_its_command, Phase::RolledBack, "no such unit"),
        (in_the_soak, Phase::Failed, "The soak failed"),
    ] {
        let Outcome { phase: reached, message, .. } = assert_holds(&schedule, "it dies").unwrap();
        assert!(reached == phase && message.contains(cause) && message.contains(LAST_WORDS), "{message}");
    }
}

#[test]
fn a_soak_that_is_taken_up_turns_back_behind_a_current_standby() {
    let failing = Schedule::plain(Mode::Iptables, Mode::Nftables, Switch::Command).failing_its_soak();
    let mut world = World::new(failing.clone(), false);
    assert_eq!(simulate(&mut world).unwrap().unwrap().phase, Phase::RolledBack);
    for at in 1..=world.effects {
        let schedule = Schedule { interruptions: vec![(at, Interruption::Kill)], ..failing.clone() };
        assert_eq!(assert_holds(&schedule, "a failing soak").unwrap().phase, Phase::RolledBack, "{at}");
    }
}
