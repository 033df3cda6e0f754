// A zoomable view of one plane of a case. Coordinates are full-resolution pixels of the plane.

const PIXELATED_MIN_MAGNIFICATION = 3;
const MAX_MAGNIFICATION = 8;
const MIN_ZOOM_RANGE = 4;
const WHEEL_DELTA_PER_DOUBLING = 300;
const MAX_CLICK_DISTANCE = 4;
const MAX_CACHED_IMAGE_PIXELS = 2 ** 27;
const REGION_PADDING = 1.25;
const MIN_REGION_FIELD = 200;
const MINIMAP_FRACTION = 0.22;
const SCALE_BAR_FRACTION = 0.25;
const OPAQUE_OUTLINE_MIN_SCALE = 1 / 20;
const MIN_OUTLINE_OPACITY = 0.4;
const NOT_ANALYSED_COLOR = "rgba(120, 130, 145, 0.35)";

const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);
const isPrinting = () => matchMedia("print").matches;

// Loads the layer files of one case. A layer set is the files of one sprite or tile, and is drawn only as a whole.
class LayerLoader {
  constructor(directory, onChange) {
    this.directory = directory;
    this.onChange = onChange;
    this.layerSets = new Map();
    this.pixelCount = 0;
  }

  // Returns the layer set only if it was requested before.
  findLayerSet(key) {
    return this.layerSets.get(key);
  }

  requestLayerSet(key, bitmask) {
    const layerSet = this.layerSets.get(key) ?? this.loadLayerSet(key, bitmask);
    this.layerSets.delete(key); // a Map iterates in insertion order, so the least recently used entry is first
    this.layerSets.set(key, layerSet);
    return layerSet;
  }

  loadLayerSet(key, bitmask) {
    const layerSet = { images: {}, isReady: false, missingFile: null, pixelCount: 0 };
    const promises = LAYER_NAMES.filter((_, bit) => bitmask & (1 << bit)).map((name) => {
      const file = `layers/${name}_${key}.${name === "image" ? "jpeg" : "png"}`;
      const image = (layerSet.images[name] = new Image());
      return new Promise((resolve, reject) => {
        image.onload = () => resolve(image.naturalWidth * image.naturalHeight);
        image.onerror = () => reject(file);
        image.src = `./${this.directory}/${file}`;
      });
    });
    const markReady = (pixelCounts) => {
      layerSet.isReady = true;
      layerSet.pixelCount = pixelCounts.reduce((sum, count) => sum + count);
      this.pixelCount += layerSet.pixelCount;
    };
    Promise.all(promises).then(markReady, (file) => (layerSet.missingFile = file)).then(this.onChange);
    return layerSet;
  }

  // Frees the least recently used layer sets, except those in `usedLayerSets`.
  evictLayerSets(usedLayerSets) {
    for (const [key, layerSet] of this.layerSets) {
      if (this.pixelCount <= MAX_CACHED_IMAGE_PIXELS) return;
      if (!layerSet.isReady || usedLayerSets.includes(layerSet)) continue;
      this.layerSets.delete(key);
      this.pixelCount -= layerSet.pixelCount;
    }
  }
}

// Returns the longest bar of 1, 2 or 5 times a power of ten that is at most `maxLength` millimetres long.
function computeScaleBar(maxLength) {
  const power = 10 ** Math.floor(Math.log10(maxLength));
  const length = power * ([5, 2].find((step) => step * power <= maxLength) ?? 1);
  const [unitSize, unit] = length >= 1 ? [1, "mm"] : length >= 1e-3 ? [1e-3, "µm"] : [1e-6, "nm"];
  return { length, label: `${Number((length / unitSize).toPrecision(3))} ${unit}` };
}

class PlaneView {
  // `state` is shared by the planes of a case: its layer `index`, `loader`, current `point` and `region`, and `redraw`.
  constructor(element, plane, state) {
    Object.assign(this, { element, plane, state });
    this.surface = element.querySelector(".surface");
    this.contexts = Object.fromEntries(
      [...element.querySelectorAll("canvas")].map((canvas) => [canvas.dataset.layer, canvas.getContext("2d")]),
    );
    const { shape, spacing } = state.index;
    this.axes = [2, 1, 0].filter((axis) => axis !== plane.axis); // of x and y
    this.size = this.axes.map((axis) => shape[axis]);
    this.pixelAspect = spacing ? spacing[this.axes[1]] / spacing[this.axes[0]] : 1;
    this.usedLayerSets = [];
    this.resetView();
    this.addSliceListener();
    this.addPointerListeners();
  }

  resetView() {
    this.zoom = 1;
    this.center = this.size.map((length) => length / 2);
  }

  getFrameSize() {
    return [this.surface.clientWidth, this.surface.clientHeight];
  }

  // Returns the screen pixels per image pixel at which `size` fills the frame.
  getFitScale(size = this.size) {
    const [frameWidth, frameHeight] = this.getFrameSize();
    return Math.min(frameWidth / size[0], frameHeight / (size[1] * this.pixelAspect));
  }

  getScales() {
    const scale = this.zoom * this.getFitScale();
    return [scale, scale * this.pixelAspect];
  }

  toScreen(point) {
    const [scales, frameSize] = [this.getScales(), this.getFrameSize()];
    return point.map((value, i) => (value - this.center[i]) * scales[i] + frameSize[i] / 2);
  }

  toImage(point) {
    const [scales, frameSize] = [this.getScales(), this.getFrameSize()];
    return point.map((value, i) => (value - frameSize[i] / 2) / scales[i] + this.center[i]);
  }

  getMaxZoom() {
    return Math.max(MIN_ZOOM_RANGE, MAX_MAGNIFICATION / this.getFitScale());
  }

  setView(zoom, center = this.center) {
    this.zoom = clamp(zoom, 1, this.getMaxZoom());
    this.center = center.map((value, i) => clamp(value, 0, this.size[i]));
    this.state.redraw();
  }

  // Multiplies the zoom by `factor`, and moves the image point at the screen point `source` to `target`.
  transformView(factor, source, target = source) {
    const anchor = this.toImage(source);
    this.setView(this.zoom * factor);
    const shifted = this.toImage(target);
    this.setView(this.zoom, this.center.map((value, i) => value + anchor[i] - shifted[i]));
  }

  showRegion({ start, stop }) {
    const size = this.axes.map((axis) => Math.max(REGION_PADDING * (stop[axis] - start[axis]), MIN_REGION_FIELD));
    const zoom = this.getFitScale(size) / this.getFitScale();
    if (zoom <= 1) this.resetView();
    else this.setView(zoom, this.axes.map((axis) => (start[axis] + stop[axis]) / 2));
  }

  addSliceListener() {
    const sliceCount = this.state.index.shape[this.plane.axis];
    this.element.querySelector("label").hidden = sliceCount === 1;
    // Slices are numbered towards the patient's right, anterior and superior, which reverses their indices.
    this.sliceInput = this.element.querySelector("input");
    this.sliceInput.max = sliceCount;
    this.sliceInput.oninput = () => {
      this.state.point[this.plane.axis] = sliceCount - this.sliceInput.value;
      this.state.redraw();
    };
  }

  addPointerListeners() {
    const pointers = new Map();
    let draggedDistance = 0;
    const getPosition = (event) => {
      const { left, top } = this.surface.getBoundingClientRect();
      return [event.clientX - left, event.clientY - top];
    };
    const measurePointers = () => {
      const [first, second = first] = pointers.values();
      const midpoint = first.map((value, i) => (value + second[i]) / 2);
      return { midpoint, distance: Math.hypot(first[0] - second[0], first[1] - second[1]) };
    };
    this.surface.onpointerdown = (event) => {
      if (event.button) return;
      this.surface.setPointerCapture(event.pointerId);
      draggedDistance = pointers.size ? Infinity : 0;
      pointers.set(event.pointerId, getPosition(event));
    };
    this.surface.onpointermove = (event) => {
      if (!pointers.has(event.pointerId)) return;
      const before = measurePointers();
      pointers.set(event.pointerId, getPosition(event));
      const after = measurePointers();
      draggedDistance += Math.hypot(...after.midpoint.map((value, i) => value - before.midpoint[i]));
      this.transformView(before.distance ? after.distance / before.distance : 1, before.midpoint, after.midpoint);
    };
    this.surface.onpointercancel = (event) => pointers.delete(event.pointerId);
    this.surface.onpointerup = (event) => {
      if (pointers.delete(event.pointerId) && draggedDistance <= MAX_CLICK_DISTANCE) this.selectPoint(getPosition(event));
    };
    this.surface.onwheel = (event) => {
      event.preventDefault();
      // A touchpad reports a pinch as a wheel event with ctrlKey and small deltas. deltaMode 1 counts lines.
      const delta = event.deltaY * (event.deltaMode ? 33 : event.ctrlKey ? 4 : 1);
      this.transformView(2 ** (-delta / WHEEL_DELTA_PER_DOUBLING), getPosition(event));
    };
  }

  // A click on the minimap centres the view there. Elsewhere, it selects the slices of the other planes.
  selectPoint(position) {
    const minimap = this.getMinimapBox();
    const fractions = minimap && position.map((value, i) => (value - minimap[i]) / minimap[i + 2]);
    if (fractions?.every((fraction) => fraction >= 0 && fraction <= 1)) {
      this.setView(this.zoom, fractions.map((fraction, i) => fraction * this.size[i]));
      return;
    }
    this.toImage(position).forEach((value, i) => {
      this.state.point[this.axes[i]] = clamp(Math.floor(value), 0, this.size[i] - 1);
    });
    this.state.redraw();
  }

  getMinimapBox() {
    if (this.zoom === 1 || this.state.index.planes.length > 1) return null;
    const scale = MINIMAP_FRACTION * this.getFitScale();
    const [width, height] = [scale * this.size[0], scale * this.size[1] * this.pixelAspect];
    return [this.surface.clientWidth - width - 8, 8, width, height];
  }

  // A patch is a layer set with its extent in the plane, and for a sprite the slice to draw.
  requestSpritePatch() {
    const { index, loader, point } = this.state;
    const { name, axis, slices_per_sprite: capacity, bitmasks } = this.plane;
    const spriteIndex = Math.floor(point[axis] / capacity);
    return {
      layerSet: loader.requestLayerSet(`${name}_${spriteIndex}`, bitmasks[spriteIndex]),
      start: [0, 0],
      stop: this.size.map((length) => Math.ceil(length / index.stride) * index.stride),
      sliceOffset: point[axis] % capacity,
      sliceCount: Math.min(capacity, index.shape[axis] - spriteIndex * capacity),
    };
  }

  // Returns the visible tiles from coarse to fine. Coarser levels are not requested, and are used only if loaded.
  requestTilePatches() {
    const { index, loader } = this.state;
    const levels = index.tile_bitmasks ?? [];
    const requestedLevel = Math.max(0, Math.round(-Math.log2(this.getScales()[0] * devicePixelRatio)));
    const [viewStart, viewStop] = [this.toImage([0, 0]), this.toImage(this.getFrameSize())];
    const patches = [];
    for (let level = levels.length - 1; level >= requestedLevel; level--) {
      const stride = 2 ** level;
      const extent = index.tile_size * stride;
      const [firstColumn, firstRow] = viewStart.map((value) => Math.max(0, Math.floor(value / extent)));
      for (let row = firstRow; row * extent < viewStop[1]; row++) {
        for (let column = firstColumn; column * extent < viewStop[0]; column++) {
          const bitmask = levels[level][row]?.[column];
          const key = `level${level}_${row}_${column}`;
          const isRequested = level === requestedLevel;
          const layerSet = bitmask && (isRequested ? loader.requestLayerSet(key, bitmask) : loader.findLayerSet(key));
          if (!layerSet || !(isRequested || layerSet.isReady)) continue;
          const start = [column * extent, row * extent];
          const stop = start.map((value, i) => Math.min(value + extent, Math.ceil(this.size[i] / stride) * stride));
          patches.push({ layerSet, start, stop, sliceOffset: 0, sliceCount: 1 });
        }
      }
    }
    return patches;
  }

  // Returns left, top, width and height, rounded to device pixels so that adjacent tiles leave no gap.
  toScreenBox(start, stop) {
    const round = (value) => Math.round(value * devicePixelRatio) / devicePixelRatio;
    const [[left, top], [right, bottom]] = [start, stop].map((point) => this.toScreen(point).map(round));
    return [left, top, right - left, bottom - top];
  }

  drawLayer(context, name, { layerSet, sliceOffset, sliceCount }, box) {
    const image = layerSet.images[name];
    if (!image) return;
    const height = image.naturalHeight / sliceCount;
    const magnification = box[2] / image.naturalWidth;
    const isLine = name === "outline" || name === "novel";
    const isSlideImage = name === "image" && this.state.index.tile_bitmasks;
    context.imageSmoothingEnabled = Boolean(isSlideImage) || magnification < (isLine ? 1 : PIXELATED_MIN_MAGNIFICATION);
    context.imageSmoothingQuality = magnification < 1 ? "high" : "low";
    // Downscaling averages a line with its transparent surroundings. Repeated drawing restores its opacity.
    const repeatCount = isLine && magnification < 1 ? Math.ceil(2 / magnification) : 1;
    for (let i = 0; i < repeatCount; i++) {
      context.drawImage(image, 0, sliceOffset * height, image.naturalWidth, height, ...box);
    }
  }

  drawPatch(patch) {
    const box = this.toScreenBox(patch.start, patch.stop);
    for (const name of LAYER_NAMES) {
      this.contexts[name].clearRect(...box);
      this.drawLayer(this.contexts[name], name, patch, box);
    }
  }

  // The halo is the dilated outline. A CSS filter makes it black around light classes and white around dark ones.
  drawHalo() {
    for (const offset of [[1, 0], [-1, 0], [0, 1], [0, -1]]) {
      this.contexts.halo.drawImage(this.contexts.outline.canvas, ...offset, ...this.getFrameSize());
    }
  }

  drawNotAnalysedTiles() {
    const { tile_bitmasks: levels, tile_size: tileSize } = this.state.index;
    const context = this.contexts.image;
    context.fillStyle = NOT_ANALYSED_COLOR;
    levels?.[0]?.forEach((bitmasks, row) => {
      for (let first = bitmasks.indexOf(0), end; first >= 0; first = bitmasks.indexOf(0, end)) {
        for (end = first; bitmasks[end] === 0; ) end++;
        const stop = [end, row + 1].map((count, i) => Math.min(count * tileSize, this.size[i]));
        context.fillRect(...this.toScreenBox([first * tileSize, row * tileSize], stop));
      }
    });
  }

  strokeBox(box, color) {
    for (const [strokeStyle, lineWidth] of [["#000", 4], [color, 2]]) {
      Object.assign(this.contexts.marks, { strokeStyle, lineWidth }).strokeRect(...box);
    }
  }

  drawScaleBar() {
    const millimetresPerPixel = this.state.index.spacing[this.axes[0]] / this.getScales()[0];
    const [frameWidth, frameHeight] = this.getFrameSize();
    const { length, label } = computeScaleBar(SCALE_BAR_FRACTION * frameWidth * millimetresPerPixel);
    const width = length / millimetresPerPixel;
    const context = Object.assign(this.contexts.marks, { font: "12px sans-serif", fillStyle: "#fffe" });
    context.fillRect(6, frameHeight - 24, width + context.measureText(label).width + 15, 18);
    context.fillStyle = "#000";
    context.fillRect(11, frameHeight - 17, width, 4);
    context.fillText(label, width + 16, frameHeight - 11);
    context.canvas.setAttribute("aria-label", `Scale bar: ${label}`);
  }

  drawMinimap(spritePatch, box) {
    const context = this.contexts.marks;
    for (const name of ["image", "review", "novel"]) {
      context.globalAlpha = name === "image" ? 1 : 0.5;
      this.drawLayer(context, name, spritePatch, box);
    }
    context.globalAlpha = 1;
    this.strokeBox(box, "#fff");
    const toMinimap = (point) => point.map((value, i) => box[i] + box[i + 2] * clamp(value / this.size[i], 0, 1));
    const [[left, top], [right, bottom]] = [[0, 0], this.getFrameSize()].map((point) => toMinimap(this.toImage(point)));
    this.strokeBox([left, top, right - left, bottom - top], "#ff4040");
  }

  drawMarks(spritePatch) {
    const { index, point, region } = this.state;
    const project = (position) => this.axes.map((axis) => position[axis]);
    const { axis } = this.plane;
    if (region && region.start[axis] <= point[axis] && point[axis] < region.stop[axis]) {
      this.strokeBox(this.toScreenBox(project(region.start), project(region.stop)), "#fff");
    }
    if (index.planes.length > 1) {
      const [x, y] = this.toScreen(project(point).map((value) => value + 0.5));
      const context = Object.assign(this.contexts.marks, { fillStyle: "#ff4040" });
      for (const offset of [-16, 6]) {
        context.fillRect(x + offset, y - 1, 10, 2);
        context.fillRect(x - 1, y + offset, 2, 10);
      }
    }
    if (index.spacing) this.drawScaleBar();
    const minimapBox = this.getMinimapBox();
    if (minimapBox) this.drawMinimap(spritePatch, minimapBox);
  }

  // Returns the status: "ready", "refining" while finer tiles load, "loading", or "missing" with the file's name.
  draw() {
    const { index, point } = this.state;
    const sliceCount = index.shape[this.plane.axis];
    this.sliceInput.value = sliceCount - point[this.plane.axis];
    this.element.querySelector("output").value = `${this.plane.name} ${this.sliceInput.value} of ${sliceCount}`;
    const [width, height] = this.getFrameSize();
    if (!width || !height) return { status: "loading" };
    for (const context of Object.values(this.contexts)) {
      // Assigning the size also clears the canvas.
      Object.assign(context.canvas, { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) });
      context.scale(devicePixelRatio, devicePixelRatio);
    }
    const patches = [this.requestSpritePatch(), ...this.requestTilePatches()];
    this.usedLayerSets = patches.map((patch) => patch.layerSet);
    const missingFile = this.usedLayerSets.find((layerSet) => layerSet.missingFile)?.missingFile;
    if (missingFile) return { status: "missing", missingFile };
    if (!patches[0].layerSet.isReady) return { status: "loading" };
    const readyPatches = patches.filter((patch) => patch.layerSet.isReady);
    readyPatches.forEach((patch) => this.drawPatch(patch));
    this.drawNotAnalysedTiles();
    this.drawHalo();
    // Where a slide's objects are a few screen pixels wide, opaque outlines would hide all of its tissue.
    const opacity = clamp(this.getScales()[0] / OPAQUE_OUTLINE_MIN_SCALE, MIN_OUTLINE_OPACITY, 1);
    this.element.style.setProperty("--zoom-opacity", opacity);
    this.drawMarks(patches[0]);
    return { status: readyPatches.length === patches.length ? "ready" : "refining" };
  }
}
