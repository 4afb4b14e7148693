//! A SentencePiece model's file: the few fields of its `ModelProto` that decide the ids.

use std::collections::HashSet;

const DAMAGED: &str = "it is cut short or damaged";
/// SentencePiece refuses longer pieces too.
const MAX_PIECE_BYTES: usize = 8000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Normal,
    Unknown,
    /// No text becomes it.
    Control,
    /// It is found in a text as it stands, before normalizing and merging.
    UserDefined,
    Unused,
    Byte,
}

pub(crate) struct Piece {
    pub text: String,
    pub score: f32,
    pub kind: Kind,
}

pub(crate) struct Model {
    /// By id.
    pub pieces: Vec<Piece>,
    pub unknown: usize,
    pub is_bpe: bool,
    pub byte_fallback: bool,
    /// The spellings of the start, end and padding tokens, which the model need not have.
    pub roles: [(&'static str, String); 3],
    /// The rules of normalization, compiled.
    pub charsmap: Vec<u8>,
    pub add_dummy_prefix: bool,
    pub remove_extra_whitespaces: bool,
    /// The dummy prefix goes after the text.
    pub whitespace_as_suffix: bool,
}

enum Field<'a> {
    Number(u64),
    Float(f32),
    Bytes(&'a [u8]),
}

impl Model {
    pub(crate) fn parse(data: &[u8]) -> Result<Self, String> {
        let mut model = Self {
            pieces: Vec::new(),
            unknown: 0,
            is_bpe: false,
            byte_fallback: false,
            roles: [("bos", "<s>"), ("eos", "</s>"), ("pad", "<pad>")].map(|(a, b)| (a, b.into())),
            charsmap: Vec::new(),
            add_dummy_prefix: true,
            remove_extra_whitespaces: true,
            whitespace_as_suffix: false,
        };
        let mut has_normalizer = false;
        for field in fields(data)? {
            match field {
                (1, Field::Bytes(piece)) => model.pieces.push(Piece::parse(piece)?),
                (2, Field::Bytes(trainer)) => model.read_trainer(trainer)?,
                (3, Field::Bytes(normalizer)) => {
                    model.read_normalizer(normalizer)?;
                    has_normalizer = true;
                }
                _ => {}
            }
        }
        // A file that is cut between two pieces is still a valid message.
        if !has_normalizer {
            return Err(DAMAGED.into());
        }
        let mut seen = HashSet::new();
        if let Some(piece) = model.pieces.iter().find(|piece| !seen.insert(&piece.text)) {
            return Err(format!("it has the piece {:?} twice", piece.text));
        }
        let unknown = model.pieces.iter().position(|piece| piece.kind == Kind::Unknown);
        model.unknown = unknown.ok_or("it has no piece for unknown text")?;
        Ok(model)
    }

    fn read_trainer(&mut self, data: &[u8]) -> Result<(), String> {
        for field in fields(data)? {
            match field {
                (3, Field::Number(kind @ (1 | 2))) => self.is_bpe = kind == 2,
                (3, _) => {
                    return Err("it is a model of words or characters, not BPE or Unigram".into());
                }
                (24, Field::Number(value)) => self.whitespace_as_suffix = value != 0,
                (35, Field::Number(value)) => self.byte_fallback = value != 0,
                (number @ 46..=48, Field::Bytes(piece)) if !piece.is_empty() => {
                    self.roles[number as usize - 46].1 = String::from_utf8_lossy(piece).into();
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn read_normalizer(&mut self, data: &[u8]) -> Result<(), String> {
        for field in fields(data)? {
            match field {
                (2, Field::Bytes(charsmap)) => self.charsmap = charsmap.into(),
                (3, Field::Number(value)) => self.add_dummy_prefix = value != 0,
                (4, Field::Number(value)) => self.remove_extra_whitespaces = value != 0,
                (5, Field::Number(0)) => return Err("it does not escape white space".into()),
                _ => {}
            }
        }
        Ok(())
    }
}

impl Piece {
    fn parse(data: &[u8]) -> Result<Self, String> {
        use Kind::{Byte, Control, Normal, Unknown, Unused, UserDefined};
        let mut piece = Self { text: String::new(), score: 0.0, kind: Normal };
        for field in fields(data)? {
            match field {
                (1, Field::Bytes(text)) => {
                    piece.text = str::from_utf8(text).or(Err(DAMAGED))?.into()
                }
                (2, Field::Float(score)) => piece.score = score,
                (3, Field::Number(kind @ 1..=6)) => {
                    piece.kind =
                        [Normal, Unknown, Control, UserDefined, Unused, Byte][kind as usize - 1];
                }
                _ => {}
            }
        }
        let is_sound = (1..=MAX_PIECE_BYTES).contains(&piece.text.len()) && piece.score.is_finite();
        if is_sound { Ok(piece) } else { Err(DAMAGED.into()) }
    }
}

/// The numbers and values of a message's fields, in the wire format of Protocol Buffers.
fn fields(mut data: &[u8]) -> Result<Vec<(u64, Field<'_>)>, &'static str> {
    let mut fields = Vec::new();
    while !data.is_empty() {
        fields.push(field(&mut data).ok_or(DAMAGED)?);
    }
    Ok(fields)
}

fn field<'a>(data: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    let key = varint(data)?;
    let value = match key & 7 {
        0 => Field::Number(varint(data)?),
        1 => Field::Number(u64::from_le_bytes(data.split_off(..8)?.try_into().ok()?)),
        2 => {
            let length = usize::try_from(varint(data)?).ok()?;
            Field::Bytes(data.split_off(..length)?)
        }
        5 => Field::Float(f32::from_le_bytes(data.split_off(..4)?.try_into().ok()?)),
        _ => return None,
    };
    Some((key >> 3, value))
}

fn varint(data: &mut &[u8]) -> Option<u64> {
    let last = data.iter().take(10).position(|byte| *byte < 0x80)?;
    let bytes = data.split_off(..=last)?;
    Some(bytes.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7F)))
}
