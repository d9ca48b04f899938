//! English-like text that is new each time, at about the cost of copying it.

use fastrand::Rng;

/// As GPT-2 counts this text.
const BYTES_PER_TOKEN: f64 = 4.6;
const PHRASES: usize = 16_384;
const COMMON: &str = "the of and to a in is that for it with as was on be by at this have from or \
    had not but what all were when we there can an your which their said if do will each about how \
    up out them then she many some so these would other into has more her two like him see time \
    could no make than first been its who now people my made over did down only way may little \
    very after because between government important different through during without another";
const STEMS: &str = "work play form port press view count mark light hand call turn order point \
    open load print cover build search test train learn plant paint record report present collect \
    direct connect construct account comfort command content correct credit design detail \
    develop effect employ establish exact expect explain farm fill finish fold gather govern ground \
    head help hold inform interest join land limit list market mind mount number obtain own pack \
    part perform person power product question reason respect rest return season sign sound stand \
    start state step storm strain stream suit talk touch track treat trust value walk watch water";
const PREFIXES: [&str; 8] = ["re", "un", "over", "pre", "mis", "under", "out", "inter"];
const SUFFIXES: [&str; 8] = ["s", "ed", "ing", "er", "ers", "able", "ment", "less"];
/// Escaped for JSON, which a proxy that reads the text has to undo.
const ENDINGS: [&str; 8] = [",", ",", ".", ".", "", "", "", ".\\n\\n"];

/// Strings random phrases together. Single words come again, as in English, but no passage does.
pub struct Prose {
    phrases: Vec<String>,
    rng: Rng,
}

impl Prose {
    pub fn new() -> Self {
        let mut rng = Rng::new();
        let [common, stems] = [COMMON, STEMS].map(|list| list.split(' ').collect::<Vec<_>>());
        let phrases = (0..PHRASES).map(|_| phrase(&common, &stems, &mut rng)).collect();
        Self { phrases, rng }
    }

    /// Appends the inside of a JSON string.
    pub fn write(&mut self, tokens: usize, text: &mut String) {
        let end = text.len() + (tokens as f64 * BYTES_PER_TOKEN) as usize;
        // No two texts share even their first phrase.
        text.extend((0..8).map(|_| self.rng.alphanumeric()));
        while text.len() < end {
            text.push_str(&self.phrases[self.rng.usize(..PHRASES)]);
        }
    }
}

fn phrase(common: &[&str], stems: &[&str], rng: &mut Rng) -> String {
    let mut phrase = String::new();
    for _ in 0..rng.usize(4..12) {
        phrase.push(' ');
        if rng.f32() < 0.6 {
            phrase.push_str(favouring_first(common, rng));
            continue;
        }
        if rng.f32() < 0.15 {
            phrase.push_str(favouring_first(&PREFIXES, rng));
        }
        phrase.push_str(favouring_first(stems, rng));
        if rng.bool() {
            phrase.push_str(favouring_first(&SUFFIXES, rng));
        }
    }
    phrase + ENDINGS[rng.usize(..ENDINGS.len())]
}

fn favouring_first<'a>(words: &[&'a str], rng: &mut Rng) -> &'a str {
    let last = rng.usize(..words.len());
    words[rng.usize(..=last)]
}
