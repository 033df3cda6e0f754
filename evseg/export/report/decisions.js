// The reviewer's decisions, in localStorage and as CSV. Each belongs to a result_id, which identifies a case's maps.

const DECISIONS = ["accepted", "rejected", "flagged"];
const DECISION_COLUMNS = ["case", "decision", "note", "result_id", "decided_at"];
// A spreadsheet would evaluate such text as a formula. Leading apostrophes match too, so that escaping is reversible.
const FORMULA_PATTERN = /^'* *[=+\-@\t\r]/;

class DecisionStore {
  constructor(onStorageError) {
    this.onStorageError = onStorageError;
    this.unstoredRecords = new Map();
  }

  // All pages that are opened from disk can share one storage, so the key includes this page's path.
  getKey(resultId) {
    return `evseg:${location.pathname}:${resultId}`;
  }

  getRecord(resultId) {
    let record = this.unstoredRecords.get(resultId);
    try {
      record ??= JSON.parse(localStorage.getItem(this.getKey(resultId)));
    } catch {
      this.onStorageError();
    }
    return record ?? { decision: "", note: "", decided_at: "" };
  }

  setRecord(resultId, record) {
    try {
      localStorage.setItem(this.getKey(resultId), JSON.stringify(record));
      this.unstoredRecords.delete(resultId);
    } catch {
      this.unstoredRecords.set(resultId, record);
      this.onStorageError();
    }
  }
}

function formatDecisionsCsv(records) {
  const formatCell = (text) => `"${(FORMULA_PATTERN.test(text) ? `'${text}` : text).replaceAll('"', '""')}"`;
  const lines = records.map((record) => DECISION_COLUMNS.map((column) => formatCell(record[column])).join(","));
  // Excel reads a CSV file as UTF-8 only if it has a byte order mark.
  return `\ufeff${[DECISION_COLUMNS.join(","), ...lines].join("\r\n")}\r\n`;
}

function parseCsv(text) {
  // Spreadsheets in many locales save with semicolons.
  const delimiter = text.match(/[,;\t]/)?.[0] ?? ",";
  const cellPattern = new RegExp(`(?:"((?:[^"]|"")*)"|([^"${delimiter}\r\n][^${delimiter}\r\n]*)?)(${delimiter}|\r\n|\r|\n|$)`, "y");
  const rows = [[]];
  while (cellPattern.lastIndex < text.length) {
    const match = cellPattern.exec(text);
    if (!match) throw new Error(`row ${rows.length} has an unbalanced quotation mark`);
    const [, quoted, unquoted = "", separator] = match;
    rows.at(-1).push(quoted?.replaceAll('""', '"') ?? unquoted);
    if (separator !== delimiter) rows.push([]);
  }
  return rows;
}

// Returns the records that have a decision or a note. Throws if any row is invalid.
function parseDecisionsCsv(buffer) {
  let text;
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(buffer);
  } catch {
    throw new Error('it is not UTF-8 text. In a spreadsheet, save it as "CSV UTF-8"');
  }
  const [header, ...rows] = parseCsv(text);
  const missingColumns = ["decision", "result_id"].filter((column) => !header.includes(column));
  if (missingColumns.length) throw new Error(`it has no column named ${missingColumns.join(" or ")}`);
  const parseCell = (cell = "") => (cell.startsWith("'") && FORMULA_PATTERN.test(cell) ? cell.slice(1) : cell);
  const records = rows.map((cells, index) => {
    const record = Object.fromEntries(DECISION_COLUMNS.map((name) => [name, parseCell(cells[header.indexOf(name)])]));
    record.decision = record.decision.trim().toLowerCase();
    if (record.decision && !DECISIONS.includes(record.decision)) {
      throw new Error(`row ${index + 2} has the decision "${record.decision}"; expected ${DECISIONS.join(", ")} or none`);
    }
    return record;
  });
  return records.filter((record) => record.decision || record.note);
}
