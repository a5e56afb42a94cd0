//! The values in a row of a CSV file, in the spellings that spreadsheets give them.

use std::str::FromStr;

use csv::StringRecord;

use super::header::Header;
use crate::error::{Error, Result, ensure, error, quote};
use crate::limits::MOST_SIZE;

/// Spreadsheets save truth values in their own language.
const TRUE: [&str; 9] = ["true", "1", "yes", "y", "wahr", "vrai", "verdadero", "vero", "verdadeiro"];
const FALSE: [&str; 8] = ["false", "0", "no", "n", "falsch", "faux", "falso", "none"];
const GROUP_MARKS: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '_'];

/// A row of values.
pub struct Line<'a> {
    pub(super) header: &'a Header,
    pub(super) record: &'a StringRecord,
    /// The number of its line in the file.
    pub number: u64,
}

/// The digits of a number such as 4.096E+03, unless it may have been rounded to fewer than it needs.
fn without_exponent(text: &str) -> Option<String> {
    let (mantissa, exponent) = text.split_once(['e', 'E'])?;
    let (first, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let (whole, rest) = fraction.split_at_checked(exponent.parse().ok()?)?;
    rest.bytes().all(|digit| digit == b'0').then(|| format!("{first}{whole}"))
}

/// Takes 4096, 4096.0, 4,096 and 4.096E+03.
fn whole_number(text: &str) -> Result<usize> {
    let text = &without_exponent(text).unwrap_or(text.into());
    let parts: Vec<_> = text.split(GROUP_MARKS).collect();
    let is_decimal = parts.len() == 2 && text.contains(['.', ',']) && parts[1].bytes().all(|digit| digit == b'0');
    let is_grouped = (1..=3).contains(&parts[0].len()) && parts[1..].iter().all(|part| part.len() == 3);
    ensure!(!(is_decimal && is_grouped), InvalidArgument, "it could be {0} or {0}000; write only digits", parts[0]);
    let digits = if is_decimal {
        parts[0].into()
    } else if is_grouped {
        parts.concat()
    } else {
        text.into()
    };
    let number = digits.parse().ok().filter(|&number| number <= MOST_SIZE);
    number.ok_or_else(|| error!(InvalidArgument, "it must be a whole number up to {MOST_SIZE}, with all its digits"))
}

impl Line<'_> {
    /// `None` for an empty cell, or where there is no such column.
    pub fn text(&self, column: &str) -> Result<Option<&str>> {
        Ok(self.header.column(column)?.and_then(|i| self.record.get(i)).filter(|cell| !cell.is_empty()))
    }

    fn value<T>(&self, column: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let parse = |text| parse(text).map_err(|cause| cause.during(&format!("{column} is {}", quote(text))));
        self.text(column)?.map(parse).transpose()
    }

    /// The value of a cell that must not be empty.
    pub fn required<'a, T>(&'a self, column: &str, get: impl Fn(&'a Self, &str) -> Result<Option<T>>) -> Result<T> {
        get(self, column)?.ok_or_else(|| error!(InvalidArgument, "{column} is empty"))
    }

    /// As `required`, where the file has the column at all.
    pub fn if_present<'a, T>(
        &'a self,
        column: &str,
        get: impl Fn(&'a Self, &str) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.header.column(column)?.map(|_| self.required(column, get)).transpose()
    }

    /// A type, a format or another value that the library has a name for.
    pub fn parsed<T: FromStr<Err = Error>>(&self, column: &str) -> Result<Option<T>> {
        self.value(column, str::parse)
    }

    /// A whole number.
    pub fn size(&self, column: &str) -> Result<Option<usize>> {
        self.value(column, whole_number)
    }

    /// A number with a decimal point or comma.
    pub fn real(&self, column: &str) -> Result<Option<f64>> {
        let parse = |text: &str| text.replace(',', ".").parse().ok().filter(|it: &f64| it.is_finite());
        self.value(column, |text| parse(text).ok_or_else(|| error!(InvalidArgument, "it must be a number")))
    }

    /// A truth value, in any of the languages that spreadsheets save one in.
    pub fn flag(&self, column: &str) -> Result<Option<bool>> {
        self.value(column, |text| match &*text.to_lowercase() {
            text if TRUE.contains(&text) => Ok(true),
            text if FALSE.contains(&text) => Ok(false),
            _ => Err(error!(InvalidArgument, "it must be True or False")),
        })
    }

    /// Gives the version of a row, which is 1 if it names none. It refuses one that a later release wrote.
    pub fn check_version(&self, newest: usize) -> Result<usize> {
        let version = self.size("version")?.unwrap_or(1);
        ensure!(
            (1..=newest).contains(&version),
            InvalidArgument,
            "the row has version {version}, and this release reads up to version {newest}; use the release that wrote it"
        );
        Ok(version)
    }
}

#[cfg(test)]
mod tests {
    use super::whole_number;

    #[test]
    fn whole_numbers_are_read_or_refused_but_never_guessed() {
        for text in
            ["14336", "14336.0", "14336,00", "14,336", "14.336", "14\u{a0}336", "14'336", "14336.000", "1.43360E+04"]
        {
            assert_eq!(whole_number(text).unwrap(), 14336, "{text}");
        }
        assert_eq!(whole_number("1,000,000").unwrap(), 1_000_000);
        for text in ["4.000", "32,000", "4.5", "1.43E+04", "-1", "4,09", "x", ".", "99999999999999999999"] {
            assert!(whole_number(text).is_err(), "{text}");
        }
    }
}
