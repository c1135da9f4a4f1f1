//! A run starts, moves, and may soak. A failed soak moves again.

mod context;
mod guarding;
mod moving;
mod soaking;
mod starting;

use self::{
    context::{Context, Transition},
    guarding::Guarding,
    moving::Move,
    soaking::Soaking,
    starting::Start,
};
use crate::{Effect, Input, Now, Options, Request};

pub struct State {
    context: Context,
    activity: Activity,
}

enum Activity {
    Starting(Box<Start>),
    /// The only one with a journal. It is that journal, and timers that a new process sets afresh.
    Moving(Box<Move>),
    Soaking(Box<Soaking>),
    Guarding(Box<Guarding>),
    Ended,
}

impl State {
    /// Its first input is [`Input::Start`].
    pub fn new(request: Request, options: Options) -> State {
        State { context: Context::new(request, options), activity: Activity::Starting(Box::default()) }
    }
}

pub fn step(State { context: mut cx, mut activity }: State, input: Input, now: Now) -> (State, Vec<Effect>) {
    cx.now = now;
    // The effects behind one that fails are dropped.
    cx.follows_api.take_if(|_| matches!(input, Input::Failed(_)));
    let next = match (input, &mut activity) {
        (Input::Fact(fact), _) => {
            cx.note(fact);
            None
        }
        (input, Activity::Starting(start)) => {
            start.on(input, &mut cx).unwrap_or_else(|failure| Some(cx.finish(Err(failure))))
        }
        (input, Activity::Moving(moving)) => moving.on(input, &mut cx),
        (input, Activity::Soaking(soaking)) => soaking.on(input, &mut cx),
        (input, Activity::Guarding(guarding)) => guarding.on(input, &mut cx),
        (Input::Failed(fault), Activity::Ended) => Some(cx.finish(Err(fault.into()))),
        (_, Activity::Ended) => None,
    };
    // Each later activity may write a standby, which must be able to follow the API.
    if !matches!(next, None | Some(Transition::End)) {
        cx.perform([Effect::WatchServices]);
    }
    let activity = match next {
        None => activity,
        Some(Transition::Move(journal)) => Activity::Moving(Move::begin(*journal, &mut cx)),
        Some(Transition::Resume(journal, look)) => Activity::Moving(Move::resume(*journal, &look, &mut cx)),
        Some(Transition::Soak(message)) => {
            Soaking::begin(message, &mut cx).map_or(Activity::Ended, Activity::Soaking)
        }
        Some(Transition::Guard(journal)) => Activity::Guarding(Guarding::begin(*journal, &mut cx)),
        Some(Transition::End) => Activity::Ended,
    };
    let effects = std::mem::take(&mut cx.effects);
    (State { context: cx, activity }, effects)
}
