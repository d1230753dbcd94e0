// Reads the files that the user attaches. An attachment has a `name`, and either a `text` or a picture's data `url`.

import { bytes, element, quietButton } from "./common.js";
import { request } from "./server.js";

const MIB = 1024 * 1024;
const LARGEST_FILE_BYTES = 20 * MIB; // In base64, this still fits in the server's 32 MiB for a request.
// Every request carries all pictures of its chat, so a larger one is scaled down, to more than the model looks at.
const LARGEST_UNSCALED_PICTURE_BYTES = 2 * MIB;
const SCALED_PICTURE_PIXELS = 2048 * 2048;
const JPEG_QUALITY = 0.92;
const PICTURE_TYPE = /^image\/(?!svg)/;
const ENCODING_OF_MARK = { "255,254": "utf-16le", "254,255": "utf-16be" };

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(new Error(`${file.name} could not be read.`)));
    reader.readAsDataURL(file);
  });
}

function scaledDown(bitmap) {
  const scale = Math.min(1, Math.sqrt(SCALED_PICTURE_PIXELS / (bitmap.width * bitmap.height)));
  const canvas = element("canvas", "");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG has no transparency.
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

async function readPicture(file) {
  const { modalities } = await (await request("props")).json();
  if (!modalities.vision) throw new Error(`${file.name} is a picture, and this server's model takes only text.`);
  if (file.size <= LARGEST_UNSCALED_PICTURE_BYTES) return dataUrlOf(file);
  // The server reads formats that the browser does not, such as TIFF.
  return createImageBitmap(file).then(scaledDown, () => dataUrlOf(file));
}

async function readText(file) {
  const data = new Uint8Array(await file.arrayBuffer());
  const encoding = ENCODING_OF_MARK[data.subarray(0, 2).join()] ?? "utf-8";
  const refusal = new Error(`${file.name} is neither a picture nor text in UTF-8. If it is text, save it as UTF-8.`);
  let text;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(data);
  } catch {
    throw refusal;
  }
  if (text.includes("\0")) throw refusal;
  return text.replaceAll("\r\n", "\n");
}

/** Returns a file as an attachment, or throws an Error that names the file and the cause. */
export async function readAttachment(file) {
  const { name } = file;
  if (file.size > LARGEST_FILE_BYTES) throw new Error(`${name} is larger than ${bytes(LARGEST_FILE_BYTES)}.`);
  if (PICTURE_TYPE.test(file.type)) return { name, url: await readPicture(file) };
  return { name, text: await readText(file) };
}

/** Returns the list item that shows an attachment. With `onRemove`, it has a button that calls that function. */
export function attachmentItem({ name, url }, onRemove) {
  const item = element("li", "", element("span", "", name));
  if (url) {
    const picture = element("img", "");
    picture.src = url;
    picture.alt = "";
    item.prepend(picture);
  }
  if (onRemove) {
    const button = quietButton("×", onRemove);
    button.ariaLabel = `Remove ${name}`;
    item.append(button);
  }
  return item;
}
