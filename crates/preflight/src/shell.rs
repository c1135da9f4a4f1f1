use std::borrow::Cow;

use proxyshift_model::printable;

/// Outside text as one word of a suggested command.
pub(crate) fn word(text: &str) -> String {
    // The only text that cannot be quoted has a NUL, and that has just been escaped.
    shlex::try_quote(&printable(text)).map(Cow::into_owned).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_hostile_name_stays_one_word() {
        let quoted = super::word("x'; rm -rf $(pwd)\n\0");
        assert_eq!(shlex::split(&quoted), Some(vec!["x'; rm -rf $(pwd)\\n\\u{0}".to_owned()]));
        assert!(quoted.contains('\'') && !quoted.contains('\n'));
    }
}
