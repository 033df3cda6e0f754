// Connects the worklist, the viewer and the decisions.

const ZOOM_KEY_FACTOR = 1.5;

const getElement = (selector) => document.querySelector(selector);
const tableBody = getElement("tbody");
const frame = getElement("#frame");
const noteInput = getElement("#note");
const zoomInput = getElement("#zoom");
const decisionStore = new DecisionStore(() => (getElement("#storage-warning").hidden = false));
const getCaseName = (row) => row.querySelector("bdi").textContent;
let selectedRow;
let viewerState;
let planeViews = [];
let redrawRequest;

function showNotification(text) {
  getElement("#notification").hidden = !text;
  getElement("#notification span").textContent = text;
}

function setFrameStatus(element, status, missingFile) {
  const messages = {
    loading: "Loading…",
    missing: `This case cannot be shown: ${getCaseName(selectedRow)}/${missingFile} is missing or damaged. ` +
      "Keep this page next to the case directories, or run the command again.",
  };
  element.dataset.status = status;
  element.querySelector(":scope > .message").textContent = messages[status] ?? "";
}

function drawViews() {
  // The print layout scales the canvases as they are, so that the page shows the field that was on screen.
  if (isPrinting() || !planeViews.length) return;
  frame.style.setProperty("--aspect-ratio", frame.clientWidth / frame.clientHeight);
  for (const view of planeViews) {
    const { status, missingFile } = view.draw();
    setFrameStatus(view.element, status, missingFile);
  }
  viewerState.loader.evictLayerSets(planeViews.flatMap((view) => view.usedLayerSets));
  zoomInput.value = Math.log(planeViews[0].zoom) / Math.log(planeViews[0].getMaxZoom());
}

function requestRedraw() {
  cancelAnimationFrame(redrawRequest);
  redrawRequest = requestAnimationFrame(drawViews);
}

function updateRegionStatus() {
  const { regions = [], region_count: count } = viewerState?.index ?? {};
  const region = viewerState?.region;
  const total = count > regions.length ? `the ${regions.length} largest of ${count}` : count;
  const summary = count === undefined ? "" : `Regions: ${count}`;
  getElement("#region-status").value = region ? `Region ${regions.indexOf(region) + 1} of ${total}: ${region.kind}` : summary;
  getElement("#next-region").disabled = !regions.length;
}

function openCase(index) {
  const loader = new LayerLoader(selectedRow.dataset.directory, requestRedraw);
  viewerState = { index, loader, point: [...index.initial_point], region: null, redraw: requestRedraw };
  planeViews = index.planes.map((plane) => {
    const element = frame.appendChild(getElement("template").content.firstElementChild.cloneNode(true));
    return new PlaneView(element, plane, viewerState);
  });
  frame.dataset.planeCount = planeViews.length;
  getElement("#not-analysed").hidden = !index.tile_bitmasks?.length;
  setFrameStatus(frame, "ready");
  updateRegionStatus();
  drawViews();
}

function loadCase() {
  for (const view of planeViews) view.element.remove();
  [planeViews, viewerState] = [[], undefined];
  setFrameStatus(frame, "loading");
  updateRegionStatus();
  const row = selectedRow;
  const script = document.createElement("script");
  script.src = `./${row.dataset.directory}/layers/index.js`;
  script.onload = script.onerror = () => {
    script.remove();
    if (row !== selectedRow || viewerState) return;
    if (script.layerIndex) openCase(script.layerIndex);
    else setFrameStatus(frame, "missing", "layers/index.js");
  };
  document.head.append(script);
}

// The sequence is the whole image, followed by each region, and it wraps around.
function stepRegion(step) {
  if (!viewerState) return;
  const sequence = [null, ...viewerState.index.regions];
  showRegion(sequence.at((sequence.indexOf(viewerState.region) + step) % sequence.length));
}

function showRegion(region) {
  if (!viewerState) return;
  viewerState.region = region;
  if (region) viewerState.point = [...region.point];
  for (const view of planeViews) region ? view.showRegion(region) : view.resetView();
  updateRegionStatus();
  requestRedraw();
}

function zoomViews(getZoom) {
  for (const view of planeViews) view.setView(getZoom(view));
}

function stepSlice(step) {
  const input = planeViews[0]?.sliceInput;
  input?.stepUp(step);
  input?.oninput();
}

function updateLayerOpacity() {
  for (const control of document.querySelectorAll("[data-control]")) {
    const [visibilityInput, opacityInput] = control.querySelectorAll("input");
    frame.style.setProperty(`--${control.dataset.control}-opacity`, visibilityInput.checked ? opacityInput.value : 0);
  }
}

function showDecisions(rows = [...tableBody.rows]) {
  for (const row of rows) {
    const { decision, note } = decisionStore.getRecord(row.dataset.resultId);
    row.dataset.decision = decision;
    row.querySelector(".decision").textContent = decision;
    row.querySelector(".note").textContent = note;
  }
  const { decision, note } = decisionStore.getRecord(selectedRow.dataset.resultId);
  for (const button of document.querySelectorAll("#decision button")) button.ariaPressed = button.value === decision;
  if (noteInput.value !== note) noteInput.value = note;
  const decidedCount = tableBody.querySelectorAll('tr:not([data-decision=""])').length;
  getElement("#progress").value = `${decidedCount} of ${tableBody.rows.length} decided`;
}

function updateDecision(changes) {
  const { resultId } = selectedRow.dataset;
  decisionStore.setRecord(resultId, { ...decisionStore.getRecord(resultId), ...changes, decided_at: new Date().toISOString() });
  showDecisions([selectedRow]);
}

function toggleDecision(decision) {
  // An accepted mask can become a training label, so it must have been visible.
  const isHidden = document.querySelector("[data-status=loading], [data-status=missing]");
  if (isHidden && decision === "accepted" && selectedRow.dataset.decision !== decision) {
    showNotification("This case is not shown, so it was not accepted.");
    return;
  }
  updateDecision({ decision: selectedRow.dataset.decision === decision ? "" : decision });
}

function saveDecisions() {
  const records = [...tableBody.rows].map((row) => {
    const { resultId } = row.dataset;
    return { ...decisionStore.getRecord(resultId), case: getCaseName(row), result_id: resultId };
  });
  const url = URL.createObjectURL(new Blob([formatDecisionsCsv(records)], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href: url, download: "decisions.csv" }).click();
}

async function loadDecisions(file) {
  let records;
  try {
    records = parseDecisionsCsv(await file.arrayBuffer());
  } catch (error) {
    showNotification(`${file.name} was not loaded: ${error.message}.`);
    return;
  }
  const resultIds = new Set([...tableBody.rows].map((row) => row.dataset.resultId));
  const foreignRecords = records.filter((record) => !resultIds.has(record.result_id));
  let matches = records.filter((record) => resultIds.has(record.result_id));
  const conflicts = new Set(matches.filter((record) => {
    const current = decisionStore.getRecord(record.result_id);
    return ["decision", "note"].some((field) => current[field] && current[field] !== record[field]);
  }));
  const question = `Cases whose decision or note differs from ${file.name}: ${conflicts.size}. Replace them with the file's?`;
  if (conflicts.size && !confirm(question)) matches = matches.filter((record) => !conflicts.has(record));
  for (const { result_id, decision, note, decided_at } of matches) {
    decisionStore.setRecord(result_id, { decision, note, decided_at });
  }
  showDecisions();
  const foreignSummary = ` Ignored, because they were made on other results: ${foreignRecords.length}, such as ${foreignRecords[0]?.case}.`;
  showNotification(`Decisions loaded from ${file.name}: ${matches.length}.${foreignRecords.length ? foreignSummary : ""}`);
}

function updateNavigation() {
  getElement("#previous").disabled = !selectedRow.previousElementSibling;
  getElement("#next").disabled = !selectedRow.nextElementSibling;
}

function selectRow(row) {
  if (!row || row === selectedRow) return;
  selectedRow?.removeAttribute("aria-current");
  selectedRow = row;
  row.setAttribute("aria-current", "true");
  row.scrollIntoView({ block: "nearest" });
  const { summary, inputNote } = row.dataset;
  getElement("#name").textContent = getCaseName(row);
  getElement("#guarantee").textContent = summary;
  if (inputNote) getElement("#guarantee").append(` ${inputNote}`);
  getElement("#guarantee").classList.toggle("warning", "warning" in row.dataset);
  updateNavigation();
  showDecisions([row]);
  loadCase();
  history.replaceState(null, "", `#${encodeURIComponent(getCaseName(row))}`);
}

function selectLinkedRow() {
  const fragment = location.hash.slice(1);
  // Unlike decodeURIComponent, URLSearchParams accepts a "%" that starts no escape sequence.
  const name = new URLSearchParams(`name=${fragment.replace(/[+&]/g, encodeURIComponent)}`).get("name");
  const row = [...tableBody.rows].find((candidate) => getCaseName(candidate) === name);
  showNotification(fragment && !row ? `This report has no result for the case "${name}".` : "");
  selectRow(row ?? selectedRow ?? tableBody.rows[0]);
}

// In either direction, unknown values are last, and values in different units are grouped by unit.
function sortByColumn(header) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  getElement("[aria-sort]").removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compareText = new Intl.Collator(undefined, { numeric: true }).compare;
  const getText = (cell) => cell.firstElementChild.textContent;
  const compareCells = (a, b) =>
    (a.dataset.value === "") - (b.dataset.value === "") ||
    compareText(a.dataset.unit ?? "", b.dataset.unit ?? "") ||
    sign * ("value" in a.dataset ? a.dataset.value - b.dataset.value : compareText(getText(a), getText(b)));
  const cells = [...tableBody.rows].map((row) => row.cells[header.cellIndex]).sort(compareCells);
  tableBody.replaceChildren(...cells.map((cell) => cell.parentNode));
  updateNavigation();
}

const selectNextRow = () => selectRow(selectedRow.nextElementSibling);
const selectPreviousRow = () => selectRow(selectedRow.previousElementSibling);
const KEY_HANDLERS = {
  arrowdown: selectNextRow,
  arrowup: selectPreviousRow,
  pageup: () => stepSlice(1),
  pagedown: () => stepSlice(-1),
  n: (event) => stepRegion(event.shiftKey ? -1 : 1),
  a: (event) => event.repeat || toggleDecision("accepted"),
  r: (event) => event.repeat || toggleDecision("rejected"),
  f: (event) => event.repeat || toggleDecision("flagged"),
  "+": () => zoomViews((view) => view.zoom * ZOOM_KEY_FACTOR),
  "-": () => zoomViews((view) => view.zoom / ZOOM_KEY_FACTOR),
  0: () => showRegion(null),
};

document.onkeydown = (event) => {
  if (event.target === noteInput) {
    if (event.key === "Escape") noteInput.blur();
    return;
  }
  const handleKey = KEY_HANDLERS[event.key.toLowerCase()];
  if (!handleKey || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  handleKey(event);
};
getElement("thead").onclick = (event) => sortByColumn(event.target.closest("th"));
tableBody.onclick = (event) => selectRow(event.target.closest("tr"));
getElement("#next").onclick = selectNextRow;
getElement("#previous").onclick = selectPreviousRow;
getElement("#next-region").onclick = () => stepRegion(1);
getElement("#fit").onclick = () => showRegion(null);
getElement("#controls").oninput = updateLayerOpacity;
zoomInput.oninput = () => zoomViews((view) => view.getMaxZoom() ** zoomInput.value);
for (const button of document.querySelectorAll("#decision button")) button.onclick = () => toggleDecision(button.value);
noteInput.oninput = () => updateDecision({ note: noteInput.value });
getElement("#save").onclick = saveDecisions;
getElement("#load").onclick = () => getElement("#decisions-file").click();
getElement("#decisions-file").onchange = async ({ target }) => {
  if (target.files.length) await loadDecisions(target.files[0]);
  target.value = "";
};
getElement("#notification button").onclick = () => showNotification("");
window.onhashchange = selectLinkedRow;
window.onstorage = () => showDecisions();
new ResizeObserver(drawViews).observe(frame);
updateLayerOpacity();
selectLinkedRow();
showDecisions();
