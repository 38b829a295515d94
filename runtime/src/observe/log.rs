//! `URXE_LOG`: tracing to standard error, for the `urxe` command and the preload library.
//!
//! An event is one `write` and takes no lock, so lines of several processes stay whole, and a
//! forked child cannot inherit a lock that it needs to log.

use std::time::SystemTime;
use std::{env, process};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultFields, FormatFields, Writer};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// Checks a value for `URXE_LOG`. The error is a line for the user.
pub fn check(filter: &str) -> Result<(), String> {
    parse(filter).map(drop)
}

/// Starts logging what `URXE_LOG` asks for, or else warnings and errors. Only the first call counts.
pub fn init() {
    let filter = parse(&env::var("URXE_LOG").unwrap_or_default());
    let targets = filter.clone().unwrap_or_else(|_| warnings());
    let subscriber = tracing_subscriber::registry().with(StandardError).with(targets);
    if let (Ok(()), Err(problem)) = (tracing::subscriber::set_global_default(subscriber), filter) {
        tracing::warn!("{problem}");
    }
}

fn warnings() -> Targets {
    Targets::new().with_default(Level::WARN)
}

fn parse(filter: &str) -> Result<Targets, String> {
    let level = |text: &str| {
        let advice = "use off, error, warn, info, debug or trace, alone or as TARGET=LEVEL";
        text.trim().parse::<LevelFilter>().map_err(|_| format!("URXE_LOG: {text:?} is not a level: {advice}"))
    };
    let mut directives = filter.split(',').map(str::trim).filter(|directive| !directive.is_empty());
    directives.try_fold(warnings(), |targets, directive| match directive.split_once('=') {
        Some((target, text)) => Ok(targets.with_target(target.trim().to_lowercase(), level(text)?)),
        None => Ok(targets.with_default(level(directive)?)),
    })
}

struct StandardError;

impl<S: Subscriber> Layer<S> for StandardError {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (level, target) = (*event.metadata().level(), event.metadata().target());
        let mut line = format!("urxe[{}]: {}: ", process::id(), level.as_str().to_lowercase());
        if level > Level::WARN {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            line += &format!("{}.{:06} {target}: ", now.as_secs(), now.subsec_micros());
        }
        // Write errors are ignored, since there is nowhere to report them.
        let _ = DefaultFields::new().format_fields(Writer::new(&mut line), event);
        line.push('\n');
        let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_is_read_as_people_type_it() {
        let targets = parse(" INFO , rxe_core = Trace\r\n").unwrap();
        assert!(targets.would_enable("rxe_core::requester", &Level::TRACE));
        assert!(targets.would_enable("urxe", &Level::INFO));
        assert!(!targets.would_enable("urxe", &Level::DEBUG));
    }

    #[test]
    fn a_wrong_level_is_named() {
        assert!(check("warn,verbose").unwrap_err().contains("\"verbose\""));
    }
}
