//! The values of the options `quality` and `language`.

use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use whatlang::Lang;

/// The two-letter code of ISO 639-1 for each language.
#[rustfmt::skip]
pub(crate) const CODES: [(&str, Lang); 70] = {
    use Lang::*;
    [
        ("af", Afr), ("ak", Aka), ("am", Amh), ("ar", Ara), ("az", Aze), ("be", Bel), ("bg", Bul),
        ("bn", Ben), ("ca", Cat), ("cs", Ces), ("cy", Cym), ("da", Dan), ("de", Deu), ("el", Ell),
        ("en", Eng), ("eo", Epo), ("es", Spa), ("et", Est), ("fa", Pes), ("fi", Fin), ("fr", Fra),
        ("gu", Guj), ("he", Heb), ("hi", Hin), ("hr", Hrv), ("hu", Hun), ("hy", Hye), ("id", Ind),
        ("it", Ita), ("ja", Jpn), ("jv", Jav), ("ka", Kat), ("km", Khm), ("kn", Kan), ("ko", Kor),
        ("la", Lat), ("lt", Lit), ("lv", Lav), ("mk", Mkd), ("ml", Mal), ("mr", Mar), ("my", Mya),
        ("nb", Nob), ("ne", Nep), ("nl", Nld), ("or", Ori), ("pa", Pan), ("pl", Pol), ("pt", Por),
        ("ro", Ron), ("ru", Rus), ("si", Sin), ("sk", Slk), ("sl", Slv), ("sn", Sna), ("sr", Srp),
        ("sv", Swe), ("ta", Tam), ("te", Tel), ("th", Tha), ("tk", Tuk), ("tl", Tgl), ("tr", Tur),
        ("uk", Ukr), ("ur", Urd), ("uz", Uzb), ("vi", Vie), ("yi", Yid), ("zh", Cmn), ("zu", Zul),
    ]
};

/// A published set of quality rules for English.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Quality {
    /// Gopher's rules on words, symbols and repetition
    Gopher,
    /// C4's rules, which also remove lines
    C4,
    /// Gopher's, C4's without the one on how lines end, and FineWeb's own
    Fineweb,
}

/// A language that can be detected. It parses from a code of ISO 639, such as `en` or `eng`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Language(String);

impl Language {
    /// Its two-letter code.
    pub fn code(&self) -> &str {
        &self.0
    }
}

impl FromStr for Language {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let lower = given.trim().to_lowercase();
        // Common Crawl and fastText name these by their macrolanguage.
        let name = match &*lower {
            "zho" | "chinese" => "zh",
            "fas" => "fa",
            "no" | "nor" | "norwegian" => "nb",
            name => name,
        };
        let found = CODES.iter().find(|(code, language)| {
            [code, language.code(), language.eng_name()]
                .iter()
                .any(|it| it.eq_ignore_ascii_case(name))
        });
        found.map(|(code, _)| Self((*code).into())).ok_or_else(|| {
            let codes = CODES.map(|(code, _)| code).join(", ");
            format!("the language {given:?} cannot be detected; choose from {codes}")
        })
    }
}

impl TryFrom<String> for Language {
    type Error = String;

    fn try_from(given: String) -> Result<Self, String> {
        given.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_language_of_the_library_has_a_code_of_its_own() {
        let parse = |language: &whatlang::Lang| Language::from_str(language.code()).unwrap().0;
        let codes: std::collections::HashSet<_> = whatlang::Lang::all().iter().map(parse).collect();
        assert_eq!(codes.len(), whatlang::Lang::all().len());
    }
}
